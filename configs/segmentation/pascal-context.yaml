# locality train segmentation/pascal-context --model MODEL --data VOCdevkit/VOC2010
# LocAt's probe on 59 classes. Published mIoU, without -> with LocAt: ViT-Tiny 33.71 -> 38.57, ViT-Base 43.10 -> 45.35.
# Not run at full size here.
extends: segmentation/ade20k
data: ""
