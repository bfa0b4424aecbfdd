"""Adapters for the `evaluate` library. It loads each from a folder of the metric's name."""
