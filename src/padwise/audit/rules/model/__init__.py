"""Rules on a model's files and weights."""
