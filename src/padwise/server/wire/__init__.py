"""From a body's bytes to ids, and from results to JSON. It needs no torch, so that any lane can run it."""
