# accelerate launch --num_processes 8 train.py imagenet/tiny-registers
# LocAt with four registers. Published top-1, without -> with LocAt: 72.90 -> 74.08.
# Not run at full size here.
extends: imagenet/tiny
num_register_tokens: 4
register_position_embeddings: true
