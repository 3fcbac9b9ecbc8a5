"""Bring a chat, as any tool writes it, into one form."""
