# locality train cifar100/small
# Baseline on a 0.3M-parameter ViT with Muon, sized for a CPU. docs/results.md has its accuracy.
extends: cifar100/baseline
hidden_size: 96
num_hidden_layers: 4
num_attention_heads: 3
intermediate_size: 192

use_muon: true
learning_rate: 3e-3
lr_scheduler_type: linear
num_train_epochs: 8
bf16: false
