description: Time and memory of each GRPO loss against the size of the vocabulary
set: {workload: grpo_loss}
parts:
  - grid:
      model.vocab_size: [32000, 65536, 128256]
  - description: The preset's own vocabulary
