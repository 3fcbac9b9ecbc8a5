"""Turn the bytes of each file format into rows of values."""
