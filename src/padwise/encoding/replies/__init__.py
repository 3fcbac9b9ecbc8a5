"""Turn a sampled reply into a message, with a syntax that is learned from the chat template.

`learning.py` renders a few replies and notes what stands around their parts. That is a `ReplySyntax`. `patterns.py`
makes forgiving patterns of it, with which `parser.py` reads the prose as it comes, and `calls.py` reads the calls.
"""
