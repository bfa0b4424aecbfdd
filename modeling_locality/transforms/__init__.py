"""CutMix and the other augmentations, the collators that apply them, and the preprocessing for evaluation."""
