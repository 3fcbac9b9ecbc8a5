"""Pack sequences into rows of a fixed length."""
