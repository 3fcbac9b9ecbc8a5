"""Facts on a model's weights, beyond what `checkpoint` reads."""
