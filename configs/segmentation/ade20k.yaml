# locality train segmentation/ade20k --model MODEL
# LocAt's probe (arXiv 2603.04892). Published mIoU, without -> with LocAt: ViT-Tiny 17.30 -> 23.47, ViT-Base 28.40 -> 32.64.
# Not run at full size here.
task: segmentation
data: merve/scene_parse_150
reduce_labels: true
trainable: head
segmentation_head: mlp

input_size: 512
crop_size: 512
rescale_range: [0.5, 2.0]
max_class_share: 0.75

learning_rate: 1e-3
weight_decay: 0.01
max_grad_norm: 0
lr_scheduler_type: linear
warmup_steps: 0.25
per_device_train_batch_size: 32 # the paper's total; divide it among the processes
max_steps: 20000

eval_strategy: steps
eval_steps: 0.25
save_strategy: steps
save_steps: 0.05
locality_images: 32
bf16: auto
tf32: auto
dataloader_num_workers: auto
