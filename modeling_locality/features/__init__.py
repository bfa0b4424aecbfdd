"""Forward passes that keep patch features or attention, and test-time registers."""
