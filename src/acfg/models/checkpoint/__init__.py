"""Builds a network and a tokenizer from a checkpoint's files. A new model family goes in families.py."""
