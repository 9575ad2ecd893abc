description: Small, hard settings that show whether a training step is right; the times mean nothing
set:
  workload: sequence_packing
  model: tiny
  +workload.implementations:    # your own entry stays on, and only= can name any of these
    padded: {enabled: false}
    bucketed: {enabled: false}
    bucketed_same_kernels: {enabled: false}
    tunix_learner: {enabled: false}
    tunix_learner_packed: {enabled: false}
  hardware: cpu_mesh
  hardware.mesh: [1, 1]
  dtype: fp32
  measure: quick
  measure.samples: 2
  measure.warmup: 0
parts:
  - description: Clipped ratios, a KL term that matters, and odd counts over two shards
    set:
      hardware.mesh: [2, 1]
      batch_size: 3
      workload.generations: 3
      workload.off_policy: true
      workload.epsilon: 0.3
      workload.beta: 0.5
      workload.temperature: 1.3
      model.tie_word_embeddings: false
  - description: No reference model, prompts of one token, and a sequence that fills its pack
    set:
      batch_size: 2
      workload.beta: 0
      workload.lengths: random
      workload.prompt_len: 1
      workload.response_limit: 2
      workload.pack_tokens: 3
      model.num_hidden_layers: 1
