# accelerate launch --num_processes 8 train.py imagenet/tiny
# LocAtViT-Tiny. Published top-1, without -> with LocAt: 72.39 -> 73.94.
# Not run at full size here.
extends: imagenet/common
hidden_size: 192
num_attention_heads: 3
intermediate_size: 768
drop_path_rate: 0.1
interpolate_antialias: true
