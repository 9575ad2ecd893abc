description: Tiny, hard settings for checking a decoder of your own
set:
  model: tiny
  measure: quick
  measure.samples: 3
  measure.warmup: 0
  measure.energy_s: 0
  +workload.implementations.hf_static.enabled: false   # it would compile for minutes
grid:
  dtype: [fp32, bf16]   # in fp32, rounding hides nothing
parts:
  # Padding, and a vocabulary so small that greedy rows meet EOS.
  - set:
      workload: generation
      workload.ragged: true
      workload.new_tokens: 19
      model.vocab_size: 8
      seq_len: 13
      batch_size: 15
  # Both filters, which differ if their order does.
  - set:
      workload: rollout
      workload.prompt: Add 2 and 3
      workload.temperature: 1.5
      workload.top_k: 30
      workload.top_p: 0.7
      batch_size: 7
  # Enough draws to tell the temperature.
  - set:
      workload: rollout
      workload.prompt: Add 2 and 3
      workload.temperature: 0.5
      workload.new_tokens: 24
      batch_size: 32
  # Top-p alone, and rows that cross the usual sizes of a cache's blocks.
  - set:
      workload: generation
      workload.ragged: true
      workload.temperature: 0.8
      workload.top_p: 0.6
      seq_len: 251
      batch_size: 3
  # Several groups, whose rows end at different steps.
  - set:
      workload: rollout
      workload.num_prompts: 3
      workload.prompt_len: 17
      workload.lengths: long_tail
      workload.temperature: 1.0
      batch_size: 3
  # The least there can be.
  - set: {workload: generation, workload.new_tokens: 1, seq_len: 1, batch_size: 1}
