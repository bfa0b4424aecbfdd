"""Batched and tiled forward passes, shared by predict, evaluate and training."""
