# accelerate launch --num_processes 8 train.py mini-imagenet/tiny
# LocAtViT-Tiny on mini-ImageNet. Published: a gain of 3 to 7 points over the plain ViT.
# Not run at full size here.
extends: imagenet/tiny
data: timm/mini-imagenet
learning_rate: 5e-4
num_train_epochs: 600
warmup_steps: 0.2 # 120 epochs
