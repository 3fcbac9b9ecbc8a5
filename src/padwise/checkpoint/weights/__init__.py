"""Read a model's weight files and embedding rows, without torch."""
