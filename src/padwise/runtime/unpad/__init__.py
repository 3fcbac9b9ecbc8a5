"""Run a model on the real tokens of a batch alone, as one flat row in which the sequences stay apart."""
