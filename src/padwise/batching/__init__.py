"""Decide which examples go together, and build their arrays."""
