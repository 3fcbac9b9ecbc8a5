"""Rules on one batch."""
