# locality study studies/cpu-initialization
# cifar100/fast with and without mimetic initialisation, scored on held-out training images. docs/results.md has the result.
recipe: cifar100/fast
set: {holdout_fraction: 0.1, bf16: false}
seeds: [0]
conditions:
  plain:
    mimetic_init: false
  mimetic:
    mimetic_init: true
