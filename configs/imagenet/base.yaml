# accelerate launch --num_processes 8 train.py imagenet/base
# LocAtViT-Base. Published top-1, without -> with LocAt: 80.99 -> 82.31.
# Not run at full size here.
extends: imagenet/tiny
hidden_size: 768
num_attention_heads: 12
intermediate_size: 3072
drop_path_rate: 0.4
