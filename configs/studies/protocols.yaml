# locality study studies/protocols
# Baseline against Modern on the three data sets of arXiv 2605.16390. Not run at full size here.
seeds: [0, 1, 2]
conditions:
  cifar10 baseline: {recipe: cifar10/baseline, factors: {protocol: baseline, data set: cifar10}}
  cifar10 modern: {recipe: cifar10/modern, factors: {protocol: modern, data set: cifar10}}
  cifar100 baseline: {recipe: cifar100/baseline, factors: {protocol: baseline, data set: cifar100}}
  cifar100 modern: {recipe: cifar100/modern, factors: {protocol: modern, data set: cifar100}}
  tiny-imagenet baseline: {recipe: tiny-imagenet/baseline, factors: {protocol: baseline, data set: tiny-imagenet}}
  tiny-imagenet modern: {recipe: tiny-imagenet/modern, factors: {protocol: modern, data set: tiny-imagenet}}
published:
  cifar100 baseline: min_mad 0.316
  cifar100 modern: min_mad 0.008
