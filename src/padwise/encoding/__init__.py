"""Turn records into examples: framing, chats, labels, truncation and lost text."""
