"""Find facts, and give no verdicts. Each subject has the same name here and in `rules`."""
