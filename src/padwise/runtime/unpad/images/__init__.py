"""Batches with images: each distinct image is encoded once, and the text model runs on a flat row."""
