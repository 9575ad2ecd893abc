description: Tiny, hard settings for checking a trainer of your own
set:
  workload: grpo_step
  model: tiny
  dtype: fp32
  measure: quick
  measure.samples: 1
  measure.warmup: 0
parts:
  # Micro-batches that cut across groups, and a reference policy.
  - set: {batch_size: 3, workload.micro_batch: 2, workload.beta: 0.5, workload.checkpointing: false}
  - set: {workload.lora_rank: 4, workload.beta: 0.5, workload.optimizer: sgd}
  # Enough tokens to tell how they were sampled.
  - set: {batch_size: 16, workload.micro_batch: 16, workload.lengths: fixed}
  - set: {model: tiny_opt, workload.optimizer: adafactor}
  - set: {dtype: bf16, workload.lora_rank: 4}
