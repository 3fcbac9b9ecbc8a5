"""Run models. The only package that needs torch, so others import it lazily."""
