description: Rows of the batch that Liger's fused linear loss takes at a time
set:
  workload: grpo_loss
  batch_size: 8
  only: [eager, liger]
  +workload.implementations.liger.variants: {chunk: [1, 2, 4, 8]}
