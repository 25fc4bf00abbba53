"""Reads run folders and reports whether guidance helps. Nothing here needs a model or imports torch."""
