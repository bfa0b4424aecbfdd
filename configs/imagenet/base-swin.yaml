# accelerate launch --num_processes 8 train.py imagenet/base-swin
# LocAt on Swin-Base. No published figure is quoted here.
# Not run at full size here.
extends: imagenet/tiny-swin
embed_dim: 128
depths: [2, 2, 18, 2]
num_heads: [4, 8, 16, 32]
drop_path_rate: 0.4
