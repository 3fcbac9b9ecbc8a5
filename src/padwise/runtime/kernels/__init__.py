"""Quicker float32 layers for the CPU. The engines give the same results without them."""
