"""Generate text with continuous batching."""
