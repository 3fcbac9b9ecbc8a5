"""Run a model, as `check --run` does."""
