"""Check a model, its data, its batches and its training. `measure` finds facts, `rules` judges them, `report` shows
the findings, and `checks` has the ways in.
"""
