# The first GPU in CUDA_VISIBLE_DEVICES.
name: single_gpu
device: gpu
slurm: {gpus: 1, cpus: 8, memory_gib: 64}
