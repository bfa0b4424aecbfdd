# locality study studies/cutmix-ablation
# The ablation of arXiv 2605.16390 on CIFAR-100, with three seeds where it had one. Not run at full size here.
recipe: cifar100/baseline
seeds: [0, 1, 2]
grid:
  autoaugment:
    off: {}
    on: {auto_augment: cifar10}
  cutmix:
    off: {}
    on: {cutmix_alpha: 1.0}
  smoothing:
    off: {}
    on: {label_smoothing_factor: 0.1}
published:
  autoaugment=off cutmix=off smoothing=off: min_mad 0.316
  autoaugment=off cutmix=off smoothing=on: min_mad at least 0.210
  autoaugment=off cutmix=on smoothing=off: min_mad at most 0.024
  autoaugment=off cutmix=on smoothing=on: min_mad at most 0.024
  autoaugment=on cutmix=off smoothing=off: min_mad at least 0.210
  autoaugment=on cutmix=off smoothing=on: min_mad at least 0.210
  autoaugment=on cutmix=on smoothing=off: min_mad at most 0.024
  autoaugment=on cutmix=on smoothing=on: min_mad 0.008
