# The first GPU in CUDA_VISIBLE_DEVICES.
name: single_gpu
device: gpu
