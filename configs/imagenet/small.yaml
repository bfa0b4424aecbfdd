# accelerate launch --num_processes 8 train.py imagenet/small
# LocAtViT-Small. No published figure is quoted here.
# Not run at full size here.
extends: imagenet/tiny
hidden_size: 384
num_attention_heads: 6
intermediate_size: 1536
drop_path_rate: 0.2
