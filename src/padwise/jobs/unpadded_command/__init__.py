"""Run a command with its models unpadded: `process.py` starts it, and `startup.py` runs in each of its Pythons."""
