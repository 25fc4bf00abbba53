"""What release 14ec6ac (0.2) added to the promises of b8936ee."""
