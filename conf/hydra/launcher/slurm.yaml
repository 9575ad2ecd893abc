# One Slurm job for each point. Add hydra.launcher.partition, .account, .constraint as needed.
defaults:
  - submitit_slurm

nodes: ${hardware.nnodes}
gpus_per_node: ${hardware.slurm.gpus}
cpus_per_task: ${hardware.slurm.cpus}
mem_gb: ${hardware.slurm.memory_gib}
timeout_min: 60
stderr_to_stdout: true
submitit_folder: ${hydra.sweep.dir}/slurm/%j
