"""Read a GGUF file, and the tokenizer that it describes."""
