"""The readers of each layout of a data set. `finding.py` chooses among them."""
