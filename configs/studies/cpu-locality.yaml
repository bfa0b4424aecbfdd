# locality study studies/cpu-locality
# What the bias, PRR and CutMix do for a small classifier's patch features, in about two hours of one core.
# docs/results.md has what came out.
recipe: cifar100/small
set: {num_train_epochs: 4, eval_strategy: "no"}
evaluate: {protocol: collage, max_train_samples: 8000, max_eval_samples: 4000}
seeds: [0]
conditions:
  plain:
    seeds: [0, 1, 2]
  bias and PRR:
    seeds: [0, 1, 2]
    use_gaussian_bias: true
    pooling: prr
  mean pooling:
    pooling: mean
  bias:
    use_gaussian_bias: true
  PRR:
    pooling: prr
  CutMix:
    cutmix_alpha: 1.0
