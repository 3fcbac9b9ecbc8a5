"""Check a training run from inside its trainer."""
