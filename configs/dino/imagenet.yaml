# accelerate launch --num_processes 8 train.py dino/imagenet
# DINO on a ViT-Small with the bias and PRR. Published (arXiv 2603.04892): about 2 points of linear and k-NN accuracy
# over plain DINO. Not run at full size here.
task: dino
data: ILSVRC/imagenet-1k
hidden_size: 384
num_attention_heads: 6
intermediate_size: 1536
drop_path_rate: 0.1
use_gaussian_bias: true
pooling: prr
eval_crop_ratio: 0.875

learning_rate: 1e-3 # 5e-4 x total batch / 256
weight_decay: 0.04
max_grad_norm: 3
lr_scheduler_type: cosine
warmup_steps: 0.1
per_device_train_batch_size: 64
dataloader_drop_last: true
num_train_epochs: 100
bf16: auto
tf32: auto
dataloader_num_workers: 8
