"""From run folders to a verdict on guidance. Nothing here needs a model, or imports torch."""
