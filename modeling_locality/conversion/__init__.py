"""Other checkpoints to ours, one file per source family."""
