"""Measures where a model attends and what its outlier tokens hold, and puts the results into words."""
