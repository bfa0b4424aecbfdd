# accelerate launch --config_file configs/accelerate/multi-gpu.yaml --num_processes 8 train.py RECIPE
# One machine, one process per GPU. The recipe sets the precision (`bf16`).
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
