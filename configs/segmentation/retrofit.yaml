# locality train segmentation/retrofit --model google/vit-base-patch16-224 --data DATA
# The probe, with a gated Gaussian bias added to the frozen backbone and trained with the head.
# docs/segment.md says where it helped on CamVid.
extends: segmentation/probe
trainable: head_and_bias
use_gaussian_bias: true
bias_learning_rate: 5e-3
gaussian_bias_gate_scale: none # at this rate, the plain gate opens fast enough
