"""Read a model's files into one `TokenSpec`, and render its chat template."""
