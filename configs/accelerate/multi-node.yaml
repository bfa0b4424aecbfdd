# accelerate launch --config_file configs/accelerate/multi-node.yaml --machine_rank R --main_process_ip HOST train.py RECIPE
# Run it on every machine, with R from 0. `output_dir` must be on a disk that they share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
