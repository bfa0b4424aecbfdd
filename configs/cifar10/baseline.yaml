# locality train cifar10/baseline
# The Baseline protocol of arXiv 2605.16390 on CIFAR-10. Not run at full length here.
extends: cifar100/baseline
data: uoft-cs/cifar10
