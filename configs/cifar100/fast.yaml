# locality train cifar100/fast
# The small ViT, sized for ten minutes on two cores. docs/results.md has its accuracy.
# For better patch features, add `--use_gaussian_bias --pooling prr`. They add no accuracy in a run this short.
extends: cifar100/small
mimetic_init: true
crop_padding: 2 # a run this short hardly overfits
label_smoothing_factor: 0.1

learning_rate: 4e-3
num_train_epochs: 4.5
bf16: auto
eval_strategy: "no" # the finished model is always scored
