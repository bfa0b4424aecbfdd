# locality train cifar100/fast
# A small ViT with Muon, sized for ten minutes on two cores that have bfloat16. docs/performance.md has its accuracy.
extends: cifar100/baseline
hidden_size: 128
num_hidden_layers: 4
num_attention_heads: 4
intermediate_size: 256
use_gaussian_bias: true
pooling: mean

crop_padding: 2
label_smoothing_factor: 0.1

use_muon: true
learning_rate: 4e-3
lr_scheduler_type: linear
num_train_epochs: 7
bf16: auto
eval_strategy: "no" # the finished model is always scored
