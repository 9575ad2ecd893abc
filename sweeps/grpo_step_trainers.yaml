description: Our trainer against TRL's, with and without checkpointing, and with LoRA in 24 GiB
set:
  workload: grpo_step
  measure.samples: 3
  measure.warmup: 1
  measure.energy_s: 0
parts:
  # Without checkpointing, four trainers would not fit in 80 GiB together.
  - set: {model: qwen2_5_1_5b, only: [trl, trl_vllm, rlsweep]}
    grid:
      workload.checkpointing: [true, false]
  - set: {model: qwen3_4b, workload.lora_rank: 16, hardware.memory_limit_gib: 24}
