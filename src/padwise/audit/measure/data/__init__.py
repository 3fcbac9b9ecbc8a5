"""Encode data as a model will see it, and count what the data rules need."""
