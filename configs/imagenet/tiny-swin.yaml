# accelerate launch --num_processes 8 train.py imagenet/tiny-swin
# LocAt on Swin-Tiny. Published top-1, without -> with LocAt: 81.18 -> 81.43.
# Not run at full size here.
extends: imagenet/common
model_type: locality_swin
drop_path_rate: 0.1
