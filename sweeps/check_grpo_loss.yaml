description: Small, hard settings that show whether a GRPO loss is right; the times mean nothing
set:
  workload: grpo_loss
  model: tiny
  +workload.implementations:    # your own entry stays on, and only= can name any of these
    compiled: {enabled: false}
    trl_chunked: {enabled: false}
    chunked_compiled_step: {enabled: false}
    liger: {enabled: false}
    liger_triton: {enabled: false}
    cce: {enabled: false}
    fused: {enabled: false}
  measure: quick
  measure.samples: 6
  measure.warmup: 0
  measure.energy_s: 0
parts:
  - description: Every term at once, on ragged rows, under each normaliser and kind of ratio
    set:
      batch_size: 5
      seq_len: 37
      workload.ragged: true
      workload.temperature: 0.7
      workload.beta: 0.2
      workload.epsilon_low: 0.1
      workload.epsilon_high: 0.4
      workload.zero_advantage_fraction: 0.2
    grid:
      workload.loss_type: [grpo, bnpo, dr_grpo, dapo]
      workload.importance_level: [token, sequence]
      dtype: [bf16, fp32]
  - description: Normalisers that are not those of the batch
    set: {batch_size: 3, workload.max_completion_length: 200, workload.num_items_in_batch: 77}
    grid:
      workload.loss_type: [dr_grpo, dapo]
  - description: Rows of zero advantage, which have no gradient without a KL term
    set: {batch_size: 4, workload.ragged: true, workload.zero_advantage_fraction: 0.5}
  - description: One token
    set: {batch_size: 1, seq_len: 1}
  - description: No prompt, and masked tokens that are not dropped
    set: {batch_size: 4, workload.prompt_fraction: 0, workload.ragged: true, workload.drop_masked: false}
  - description: Sizes that no block divides, and more tokens than one chunk
    set: {batch_size: 3, seq_len: 1531, model.hidden_size: 72, model.vocab_size: 1031}
  - description: Logits whose exponentials overflow
    set:
      workload.logit_scale: 20
      workload.temperature: 0.5
      workload.epsilon_low: 0.9
      workload.epsilon_high: 9
