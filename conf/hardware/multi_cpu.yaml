# A distributed workload's ranks, started by torchrun and joined by gloo. They share the cores.
name: multi_cpu
device: cpu
launcher: torchrun
world_size: 2           # over all nodes
nnodes: 1
node_rank: 0
rdzv_endpoint: null     # node 0's host:port, for several nodes outside Slurm
slurm:                  # on each node
  cpus: ${for_node:4,${..world_size},${..nnodes}}
  memory_gib: ${for_node:16,${..world_size},${..nnodes}}
