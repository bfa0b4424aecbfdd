"""Finds, checks and decodes the user's photos, labels and masks."""
