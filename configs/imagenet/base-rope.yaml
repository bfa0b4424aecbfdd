# accelerate launch --num_processes 8 train.py imagenet/base-rope
# LocAt with mixed RoPE. No published figure is quoted here.
# Not run at full size here.
extends: imagenet/base
position_embedding_type: rope
layerscale_value: 1e-5
