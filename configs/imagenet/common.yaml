# accelerate launch --num_processes 8 train.py imagenet/common
# The training settings of arXiv 2603.04892, which the other ImageNet recipes extend. Alone it trains a ViT-Base with no
# stochastic depth, for which nothing is published. Not run at full size here.
data: ILSVRC/imagenet-1k
use_gaussian_bias: true
pooling: prr

crop_scale: [0.08, 1.0]
auto_augment: rand
mixup_alpha: 0.8
cutmix_alpha: 1.0
erase_prob: 0.25
label_smoothing_factor: 0.1
eval_crop_ratio: 0.9

learning_rate: 1e-3
weight_decay: 0.05
max_grad_norm: 5
lr_scheduler_type: linear
warmup_steps: 0.0667 # 20 epochs
per_device_train_batch_size: 128 # 1024 over 8 processes
num_train_epochs: 300
bf16: auto
tf32: auto
dataloader_num_workers: 8
