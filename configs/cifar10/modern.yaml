# locality train cifar10/modern
# The Modern protocol of arXiv 2605.16390 on CIFAR-10. Not run at full length here.
extends: cifar100/modern
data: uoft-cs/cifar10
