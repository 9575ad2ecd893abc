description: Rollout cost against completion length
set: {workload: rollout, model: qwen2_5_1_5b}
grid:
  workload.new_tokens: [128, 256, 512, 1024, 2048]
