"""Rules on the data."""
