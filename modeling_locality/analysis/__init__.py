"""Measures a model: where it attends, its patch features and maps, and its scores under each protocol."""
