"""Locality figures, probes of outlier tokens, and findings in words."""
