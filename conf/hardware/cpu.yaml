name: cpu
device: cpu
slurm: {cpus: 8, memory_gib: 64}
