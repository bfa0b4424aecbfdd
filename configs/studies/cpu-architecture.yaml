# locality study studies/cpu-architecture
# LocAt's parts and registers on a small ViT, sized for two cores. docs/results.md has what came out.
recipe: cifar100/small
set: {eval_strategy: steps, eval_steps: 0.25}
seeds: [0]
conditions:
  plain:
    seeds: [0, 1, 2]
    factors: {bias: off, pooling: cls, registers: 0}
  mean pooling:
    pooling: mean
    factors: {bias: off, pooling: mean, registers: 0}
  PRR:
    pooling: prr
    factors: {bias: off, pooling: prr, registers: 0}
  bias and PRR:
    seeds: [0, 1, 2]
    use_gaussian_bias: true
    pooling: prr
    factors: {bias: on, pooling: prr, registers: 0}
  bias, PRR and registers:
    use_gaussian_bias: true
    pooling: prr
    num_register_tokens: 4
    factors: {bias: on, pooling: prr, registers: 4}
published:
  bias and PRR: 3 to 7 points over plain, with a larger model (arXiv 2603.04892)
