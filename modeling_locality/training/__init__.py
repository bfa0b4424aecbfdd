"""Recipes, the Trainer subclass, tasks, checkpoints and studies."""
