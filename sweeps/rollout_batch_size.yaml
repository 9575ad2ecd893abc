description: Rollout cost against the size of the group
set: {workload: rollout, model: qwen2_5_1_5b}
grid:
  batch_size: [1, 4, 8, 16, 32]
