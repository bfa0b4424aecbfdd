# locality train segmentation/finetune --model facebook/dinov2-small --data DATA
# The whole model with the multiscale head, for the best masks. docs/segment.md has its CamVid score and time.
extends: segmentation/probe
trainable: all
segmentation_head: multiscale

learning_rate: 5e-5
head_learning_rate: 2e-3
layer_decay: 0.85
weight_decay: 0.05
max_steps: 600
