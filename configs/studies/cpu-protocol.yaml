# locality study studies/cpu-protocol
# Baseline against Baseline + CutMix on a small ViT, sized for two cores. docs/results.md has what came out.
recipe: cifar100/small
set: {num_train_epochs: 60, bf16: auto, attn_implementation: eager}
seeds: [0]
conditions:
  baseline:
    factors: {cutmix: off}
  CutMix:
    cutmix_alpha: 1.0
    factors: {cutmix: on}
published:
  baseline: min_mad 0.316, with a larger model (arXiv 2605.16390)
  CutMix: min_mad at most 0.024
