"""What the classes are called, and which label or mask value means which."""
