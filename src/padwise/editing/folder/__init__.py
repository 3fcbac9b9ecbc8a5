"""Edit a copy of a model's folder."""
