# accelerate launch --num_processes 8 train.py imagenet/tiny-jumbo
# LocAt with a Jumbo token. No published figure is quoted here.
# Not run at full size here.
extends: imagenet/tiny
num_jumbo_tokens: 6
layerscale_value: 1e-4
