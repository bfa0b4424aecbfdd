# locality train cifar100/baseline
# The compact ViT (2.4M parameters) of arXiv 2605.16390, with crops and flips only.
# Published: min_mad 0.316. Not run at full length here. We do not know the paper's optimiser settings.
data: uoft-cs/cifar100
image_size: 32
patch_size: 4
hidden_size: 192
num_hidden_layers: 8
num_attention_heads: 8
intermediate_size: 384

crop_padding: 4
cutmix_alpha: 0

learning_rate: 1e-3
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 0.05
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
num_train_epochs: 200
bf16: auto
tf32: auto
dataloader_num_workers: auto
