"""Record a training run as plain values, and judge nothing.

`padwise dry-run` copies this package into the script's own Python, which may lack padwise and have older libraries. So
it imports only the standard library at the top, and its own modules and `batch_keys` by relative names.
"""
