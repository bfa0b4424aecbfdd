# locality study studies/cpu-initialization
# The mimetic start against the plain one, and the pooling of cifar100/fast, scored on held-out training images.
# The best design of the first seed has three. docs/results.md has what came out.
recipe: cifar100/fast
set: {num_train_epochs: 3, holdout_fraction: 0.1, bf16: false}
seeds: [0]
conditions:
  plain:
    seeds: [0, 1, 2]
    mimetic_init: false
    pooling: cls
    factors: {start: plain, design: CLS}
  mimetic:
    seeds: [0, 1, 2]
    mimetic_init: true
    pooling: cls
    factors: {start: mimetic, design: CLS}
  mean pooling:
    mimetic_init: false
    pooling: mean
    factors: {start: plain, design: mean pooling}
  mimetic, mean pooling:
    mimetic_init: true
    pooling: mean
    factors: {start: mimetic, design: mean pooling}
  bias and PRR:
    mimetic_init: false
    use_gaussian_bias: true
    pooling: prr
    factors: {start: plain, design: bias and PRR}
  mimetic, bias and PRR:
    mimetic_init: true
    use_gaussian_bias: true
    pooling: prr
    factors: {start: mimetic, design: bias and PRR}
