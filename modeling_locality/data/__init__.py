"""Finding, checking and decoding data; augmentation; collators."""
