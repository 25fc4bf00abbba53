"""The OpenAI-compatible server. Needs the `serve` extra."""
