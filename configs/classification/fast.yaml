# locality train classification/fast --model facebook/dinov2-small --data DATA
# A classifier that shows where each class is, from the frozen backbone's features of whole photos.
# docs/classify.md has its method, its time and its scores.
model: "" # required
trainable: head
classification_head: patch
whole_photo: true
mix_prob: 0

max_steps: 300
learning_rate: 1e-3
lr_scheduler_type: linear
max_grad_norm: 0
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
bf16: auto
tf32: auto

eval_strategy: "no"
save_steps: 0.5
logging_steps: 0.1
locality_images: 0
