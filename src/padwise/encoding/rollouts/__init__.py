"""A chat that grows by sampled replies: `rollout.py` keeps its ids, and `bridge.py` writes what stands between."""
