# locality study studies/architecture
# LocAt's parts and registers, under the Modern protocol on CIFAR-100. Not run at full size here.
recipe: cifar100/modern
seeds: [0, 1, 2]
conditions:
  plain:
    factors: {bias: off, pooling: cls, registers: 0}
  mean pooling:
    pooling: mean
    factors: {bias: off, pooling: mean, registers: 0}
  bias:
    use_gaussian_bias: true
    factors: {bias: on, pooling: cls, registers: 0}
  PRR:
    pooling: prr
    factors: {bias: off, pooling: prr, registers: 0}
  bias and PRR:
    use_gaussian_bias: true
    pooling: prr
    factors: {bias: on, pooling: prr, registers: 0}
  registers:
    num_register_tokens: 4
    factors: {bias: off, pooling: cls, registers: 4}
  bias, PRR and registers:
    use_gaussian_bias: true
    pooling: prr
    num_register_tokens: 4
    factors: {bias: on, pooling: prr, registers: 4}
published:
  bias and PRR: 3 to 7 points over plain, with a larger model (arXiv 2603.04892)
