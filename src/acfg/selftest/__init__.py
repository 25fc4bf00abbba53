"""`acfg check`: the tests that need a user's own weights and device."""
