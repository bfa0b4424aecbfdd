# locality train segmentation/probe --model facebook/dinov2-small --data DATA
# LocAt's MLP head on a frozen backbone, for a few hundred images. docs/segment.md has its CamVid score and time.
task: segmentation
model: "" # required
trainable: head
segmentation_head: mlp

crop_size: 252
rescale_range: [0.9, 1.4]

learning_rate: 2e-3
weight_decay: 0.01
lr_scheduler_type: linear
warmup_steps: 0.05
per_device_train_batch_size: 4
max_steps: 400
bf16: auto
tf32: auto
dataloader_num_workers: auto

eval_strategy: "no" # the finished model is always scored
save_strategy: steps
save_steps: 0.25
logging_steps: 25
locality_images: 8
