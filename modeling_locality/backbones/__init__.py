"""Loads, hooks and converts vision transformers of each supported family."""
