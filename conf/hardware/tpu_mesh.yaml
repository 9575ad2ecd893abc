# A JAX workload on TPUs.
name: tpu_mesh
device: tpu
mesh: [4, 1]            # (fsdp, tp), over all nodes
nnodes: 1               # several are joined by jax.distributed, with one process on each
node_rank: 0
rdzv_endpoint: null     # node 0's host:port, for several nodes outside Slurm
launcher: ${if_several:${.nnodes},jax}
world_size: ${.nnodes}
