"""Train a tokenizer with its special tokens in place."""
