# locality train tiny-imagenet/baseline
# The Baseline protocol of arXiv 2605.16390 at 64 px, on the same 8x8 grid. Not run at full length here.
extends: cifar100/baseline
data: zh-plus/tiny-imagenet
image_size: 64
patch_size: 8
crop_padding: 8
