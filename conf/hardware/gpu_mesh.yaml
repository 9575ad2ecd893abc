# A JAX workload on GPUs.
name: gpu_mesh
device: gpu
mesh: [-1, 1]           # (fsdp, tp), over all nodes; -1 takes every GPU
nnodes: 1               # several are joined by jax.distributed, with one process on each
node_rank: 0
rdzv_endpoint: null     # node 0's host:port, for several nodes outside Slurm
launcher: ${if_several:${.nnodes},jax}
world_size: ${.nnodes}
slurm:                  # on each node
  gpus: ${for_mesh:1,${..mesh},${..nnodes}}
  cpus: ${for_mesh:4,${..mesh},${..nnodes}}
  memory_gib: ${for_mesh:32,${..mesh},${..nnodes}}
