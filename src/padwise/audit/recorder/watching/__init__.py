"""Watch a model while it runs: what it looks up, what its result depends on, and what the script reads of it."""
