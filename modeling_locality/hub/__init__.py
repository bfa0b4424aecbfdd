"""Cards and pushing."""
