# locality train quickstart
# A 0.1M-parameter ViT with the Gaussian bias and PRR on scikit-learn's digits. No network; about a minute on two cores.
data: demo:digits
image_size: 24
patch_size: 4
hidden_size: 64
num_hidden_layers: 3
num_attention_heads: 4
intermediate_size: 128
use_gaussian_bias: true
pooling: prr

crop_padding: 1
flip_prob: 0 # a mirrored digit is no digit
cutmix_alpha: 1.0
mix_prob: 0.25

use_muon: true
learning_rate: 4e-3
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 0.1
per_device_train_batch_size: 32
num_train_epochs: 10
logging_strategy: epoch
locality_images: 128
