description: Time and memory of each GRPO loss against context length, for each preset
set: {workload: grpo_loss}
grid:
  model: [qwen3_4b, qwen2_5_7b, qwen2_5_3b, llama3_8b]
  seq_len: [1k, 2k, 4k, 8k, 16k, 32k]
