# locality train segmentation/coco-stuff --model MODEL --data coco_stuff164k
# LocAt's probe on 171 classes. Published mIoU, without -> with LocAt: ViT-Tiny 20.29 -> 26.15, ViT-Base 30.43 -> 33.62.
# Not run at full size here.
extends: segmentation/ade20k
data: ""
reduce_labels: false
label_map: coco_stuff
