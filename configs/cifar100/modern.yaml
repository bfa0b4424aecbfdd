# locality train cifar100/modern
# Baseline with AutoAugment, CutMix and label smoothing.
# Published (arXiv 2605.16390): min_mad 0.008. Not run at full length here.
extends: cifar100/baseline
auto_augment: cifar10
cutmix_alpha: 1.0
label_smoothing_factor: 0.1
