# locality study studies/baseline-vs-modern --parallel 6 --pause_after_minutes 9
# The comparison of arXiv 2605.16390 on CIFAR-100, sized for one GPU with 16 cores. Not run at full size here.
seeds: [0, 1, 2]
set: {dataloader_num_workers: 2, dataloader_persistent_workers: true, eval_steps: 0.025, save_steps: 0.025}
conditions:
  baseline: {recipe: cifar100/baseline, factors: {protocol: baseline}}
  modern: {recipe: cifar100/modern, factors: {protocol: modern}}
published:
  baseline: min_mad 0.316
  modern: min_mad 0.008
