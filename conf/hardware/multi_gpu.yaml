# A distributed workload's ranks, started by torchrun and joined by NCCL.
name: multi_gpu
device: gpu
launcher: torchrun
world_size: null        # over all nodes; null is a rank for each GPU
share_device: false     # true allows more ranks than GPUs: checked, but not ranked
nnodes: 1
node_rank: 0
rdzv_endpoint: null     # node 0's host:port, for several nodes outside Slurm
slurm:                  # on each node
  gpus: ${for_node:1,${..world_size},${..nnodes}}
  cpus: ${for_node:4,${..world_size},${..nnodes}}
  memory_gib: ${for_node:32,${..world_size},${..nnodes}}
