# A JAX workload on simulated devices, which share the CPU.
name: cpu_mesh
device: cpu
mesh: [4, 1]            # (fsdp, tp), over all nodes
nnodes: 1               # several are joined by jax.distributed, with one process on each
node_rank: 0
rdzv_endpoint: null     # node 0's host:port, for several nodes outside Slurm
launcher: ${if_several:${.nnodes},jax}
world_size: ${.nnodes}
slurm: {cpus: 8, memory_gib: 64}
