"""Repair models, add tokens to them, and train tokenizers."""
