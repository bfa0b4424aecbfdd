"""Scoring protocols: a model's own head, and k-NN, linear, Hummingbird and LOST on frozen features."""
