"""The ways in. Each measures what it is given, applies the rules, and returns a report."""
