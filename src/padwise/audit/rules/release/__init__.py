"""Rules that hold a model against the one that it was made from."""
