# One device: a GPU if there is one.
name: auto
device: auto
slurm: {gpus: 1, cpus: 8, memory_gib: 64}
