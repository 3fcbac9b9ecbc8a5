"""Run a loaded model on samples, to learn what its files do not say. Only this part of `checkpoint/` needs torch."""
