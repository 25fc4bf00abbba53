"""Structured output: a JSON schema or a regular expression, enforced in any unmasking order."""
