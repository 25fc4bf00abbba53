"""`acfg check`: what can be tested only on a user's own weights and device."""
