"""Networks, checkpoints and tokenizers. All code that is specific to a model family is in this package."""
