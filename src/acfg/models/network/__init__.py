"""A single transformer implementation for all the model families that acfg supports. Start at transformer.py."""
