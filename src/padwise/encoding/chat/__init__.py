"""Render a chat, and find the assistant's turns in the result."""
