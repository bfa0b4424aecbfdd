# locality train segmentation/fast --model facebook/dinov2-small --data DATA --max_minutes 10
# The best masks in the time given: the head on frozen features first, and then the backbone too.
# docs/segment.md has its scores and what each setting gave.
task: segmentation
model: "" # required
max_minutes: 10
segmentation_head: guided
head_first_steps: 6000
cutmix_views: auto
calibrate: true

input_size: auto
crop_size: 224
rescale_range: [0.85, 1.35]
max_class_share: 1
rare_crop_prob: 0.5
dice_weight: 1
class_weight_power: 0.25

learning_rate: 2e-5
head_learning_rate: 4e-3
layer_decay: 0.9
weight_decay: 0.05
adam_beta2: 0.99
max_grad_norm: 0
lr_scheduler_type: linear
warmup_steps: 40
per_device_train_batch_size: 4
bf16: auto
tf32: auto
dataloader_num_workers: auto

eval_steps: 0.25
progress_samples: 8
save_steps: 0.25
logging_steps: 0.025
locality_images: 4
