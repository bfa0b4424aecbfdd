# locality train cifar100/locat
# Modern with LocAt's Gaussian bias and PRR.
# Published (arXiv 2603.04892, with other settings): a gain of 3 to 7 points. Not run at full length here.
extends: cifar100/modern
use_gaussian_bias: true
pooling: prr
