"""Pretraining corpora that are stored as arrays of ids."""
