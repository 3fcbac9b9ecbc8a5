"""A decoder over a paged cache, which generation and scoring share."""
