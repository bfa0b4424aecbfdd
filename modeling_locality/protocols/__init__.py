"""Scores of frozen features: k-NN, linear, Hummingbird and LOST."""
