# accelerate launch --num_processes 8 train.py imagenet/base-registers
# LocAt with four registers. No published figure is quoted here.
# Not run at full size here.
extends: imagenet/base
num_register_tokens: 4
register_position_embeddings: true
