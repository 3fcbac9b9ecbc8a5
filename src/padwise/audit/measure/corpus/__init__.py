"""Facts about the documents in token files."""
