# locality train dino/cifar100
# DINO on a 0.3M-parameter ViT, sized for a CPU. No published figure; docs/backbones.md has what it reached here.
extends: dino/imagenet
data: uoft-cs/cifar100
image_size: 32
patch_size: 4
hidden_size: 96
num_hidden_layers: 4
num_attention_heads: 4
intermediate_size: 192
drop_path_rate: 0
eval_crop_ratio: 1

global_crop_scale: [0.5, 1.0]
local_crop_size: 16
local_crop_scale: [0.2, 0.5]
num_local_crops: 2
num_prototypes: 1024
head_hidden_size: 512
teacher_momentum: 0.98
final_weight_decay: 0.04

use_muon: true
learning_rate: 2e-3
per_device_train_batch_size: 64
num_train_epochs: 2
dataloader_num_workers: 0
