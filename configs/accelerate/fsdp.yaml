# accelerate launch --config_file configs/accelerate/fsdp.yaml --num_processes 8 train.py RECIPE
# Shards weights, gradients and optimizer state by block. Evaluation gathers one full copy per GPU.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT # so that every checkpoint is a loadable model
  fsdp_cpu_ram_efficient_loading: false
