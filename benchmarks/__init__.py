"""Speed and memory, as ratios. Run a script from the repository's root: `python -m benchmarks.training_step`."""
