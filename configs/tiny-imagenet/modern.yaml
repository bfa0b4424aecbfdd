# locality train tiny-imagenet/modern
# Baseline with ColorJitter, CutMix and label smoothing (arXiv 2605.16390). Not run at full length here.
extends: tiny-imagenet/baseline
auto_augment: jitter
cutmix_alpha: 1.0
label_smoothing_factor: 0.1
