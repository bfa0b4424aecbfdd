"""CutMix and the other augmentations, and the image processors for evaluation."""
