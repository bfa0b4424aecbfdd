# locality train classification/finetune --model facebook/dinov2-small --data DATA
# A starting point for fine-tuning any checkpoint that `convert` reads on your own classes. Its settings are untuned.
# It adds no Gaussian bias or PRR, because no gain from them has been shown in fine-tuning.
model: "" # required

# A label may be about one small spot, so nothing is cropped away or pasted over.
whole_photo: true
auto_augment: jitter
mix_prob: 0
label_smoothing_factor: 0.1

learning_rate: 5e-5
head_learning_rate: 1e-3
layer_decay: 0.8
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 0.1
per_device_train_batch_size: 32
num_train_epochs: 10
min_steps: 100
bf16: auto
tf32: auto
dataloader_num_workers: auto
locality_images: 32
