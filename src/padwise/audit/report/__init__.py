"""The result of a check, and each form in which it is shown."""
