"""Decides what the classes are called, and which label or mask value means which class."""
