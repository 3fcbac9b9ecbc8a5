"""Edit a copy of a GGUF file."""
