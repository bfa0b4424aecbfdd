"""What the package adds to the code that checkpoints carry."""
