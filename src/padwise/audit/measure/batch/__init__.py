"""Read a batch that any collator made."""
