"""`LocalityTrainer`, with its callbacks, loaders, optimisers and checkpoints."""
