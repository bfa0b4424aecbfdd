"""Conditions and seeds as many runs, and their tables."""
