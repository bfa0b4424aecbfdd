"""Patch features, attention maps and test-time registers."""
