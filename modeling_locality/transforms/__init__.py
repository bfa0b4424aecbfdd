"""Augmentation, and the preprocessing for evaluation."""
