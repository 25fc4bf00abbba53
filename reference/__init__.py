"""Plain code that the engine is checked and timed against. It is not part of the package."""
