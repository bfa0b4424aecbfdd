"""One file per layout of a data set. `finding.py` recognises which one a name points to."""
