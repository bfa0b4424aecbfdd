"""Rows of photos, labels and masks, from whatever the user has."""
