"""A model's chat template: how to render it, and what it writes."""
