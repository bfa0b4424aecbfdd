# locality train cifar100/registers
# Modern with four register tokens. A model this small may have no outliers for them to remove.
# No published figure. Not run at full length here.
extends: cifar100/modern
num_register_tokens: 4
