"""Run an unedited training command through its first batches, and check them."""
