"""Embed and classify texts, in flat batches under a token budget."""
