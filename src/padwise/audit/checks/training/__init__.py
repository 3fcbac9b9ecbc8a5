"""Check a training run: from its trainer, from a callback, or from a dry run of its command."""
