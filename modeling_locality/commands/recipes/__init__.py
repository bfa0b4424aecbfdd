"""Recipe keys, files and values."""
