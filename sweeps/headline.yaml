description: The headline case of each workload, on one device
parts:
  - set:
      workload: grpo_step
      only: [trl, trl_vllm, rlsweep]
      measure.samples: 3
      measure.warmup: 1
      measure.energy_s: 0
  - set:
      workload: grpo_loss
      model: qwen3_4b
      only: [eager, compiled, trl_chunked, chunked_compiled_step, liger, liger_triton, liger_scaled_ce, cce, fused]
    grid: {seq_len: [4k, 8k, 32k]}
  - set:
      workload: rollout
      only: [hf_static, flash_attn_graph, vllm, graph]
      workload.baseline: hf_static
      measure.samples: 6
      measure.warmup: 1
  - set:
      workload: generation
      only: [hf, flash_attn_graph, graph]
      measure.samples: 8
      measure.warmup: 1
  - set: {workload: tp_qknorm}
    grid: {batch_size: [1, 64, 1024, 16384]}
  - set:
      workload: sequence_packing
      only: [padded, bucketed, bucketed_same_kernels, packed]
      measure.samples: 6
      measure.warmup: 0
