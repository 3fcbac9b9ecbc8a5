"""Record what a script does with its models as plain values, and judge nothing.

`padwise dry-run` copies this package into the script's own Python, which may lack padwise and have older libraries. So
it imports its own modules and `batch_keys` by relative names. Only `watcher.py`, `decoding.py` and `watching/` import
torch at the top, and they are themselves imported at the first call of a module.
"""
