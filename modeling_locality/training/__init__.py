"""`LocalityTrainer` and `LocalityCallback`, with their loaders, optimizers, checkpoints and pushing."""
