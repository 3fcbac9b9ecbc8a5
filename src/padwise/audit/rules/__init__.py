"""The rules. `registry` lists them, and `rule` says what one is."""
