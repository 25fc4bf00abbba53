"""General helpers that know nothing about models or guidance."""
