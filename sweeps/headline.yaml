description: The headline case of each workload, on one device
parts:
  - set: {workload: grpo_loss, model: qwen3_4b}
    grid: {seq_len: [4k, 8k]}
  - set: {measure.samples: 6, measure.warmup: 1, only: [hf_static, flash_attn_graph, graph]}
    grid: {workload: [rollout, generation]}
  - set: {workload: tp_qknorm}
    grid: {batch_size: [1, 64, 1024, 16384]}
  - set:
      workload: sequence_packing
      only: [padded, bucketed, packed]
      measure.samples: 6
      measure.warmup: 0
