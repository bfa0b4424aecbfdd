"""Decodes photos, masks and shapes into pixels."""
