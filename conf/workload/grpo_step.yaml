# @package _global_
defaults:
  - _self_
  - /model: qwen2_5_1_5b

batch_size: ${if_tiny:4,8}      # the group
dtype: ${if_tiny:fp32,auto}     # auto: bf16, or fp32 on a device with no bf16 GEMM
seed: 0

workload:
  _target_: bench.workloads.grpo_step.GrpoStep
  name: grpo_step
  description: A real trainer's whole GRPO step, from generation to the update.
  backend: bench.backends.torch
  baseline: trl
  axes: [batch_size, dtype, seed]

  num_prompts: ${if_tiny:2,16}
  prompt_len: ${if_tiny:8,256}
  new_tokens: ${if_tiny:16,1024}    # the limit of a completion
  lengths: long_tail    # where rows end: fixed at new_tokens, long_tail, or a file of your own
  lengths_column: null  # a heading or a number from 1, where the file has several
  lengths_tokenizer: null  # a hub name or a folder, where the file has the completions' text
  lengths_median: ${if_tiny:6,307}  # of long_tail, which is log-normal
  lengths_sigma: 0.7
  micro_batch: ${if_tiny:4,8}       # rows in one backward pass
  checkpointing: true
  lora_rank: 0          # 0 trains all weights
  beta: 0.0             # of the KL term; above 0, a reference policy scores the completions
  optimizer: adamw      # or adafactor, sgd

  glossary:
    batch_size: the completions in each prompt's group
    sync_ms: the time to copy the trained weights to the engine that generates
    generate_ms: the time to generate all completions
    score_ms: the time for rewards, advantages and any reference policy's pass
    train_ms: the time of the forward and backward passes
    optimizer_ms: the time of the update
    other_ms: the time to load the prompts and to log
    tokens_per_s: the completions' tokens, divided by the time of the whole step

  # An entry's further keywords go to TRL's GRPOConfig.
  implementations:
    trl:
      _target_: bench.workloads.grpo_step.implementations.trl_trainer.Trl
      requires: [trl>=1.20, transformers>=5.12]
    trl_vllm:
      _target_: bench.workloads.grpo_step.implementations.trl_vllm.TrlVllm
      pool_gib: null    # null holds every row at its limit, as far as there is room
      requires: [trl>=1.20, transformers>=5.12, vllm>=0.26]
      device: gpu
    trl_continuous:
      _target_: bench.workloads.grpo_step.implementations.trl_continuous.TrlContinuous
      pool_gib: null
      requires: [trl>=1.20, transformers>=5.12]
    rlsweep:
      _target_: bench.workloads.grpo_step.implementations.ours.Rlsweep
      requires: [trl>=1.20, transformers>=5.12]
      cpu_caveat: its CPU path is only for checking correctness; its kernels and graphs need a GPU

  tables:
    - [sync_ms, generate_ms, score_ms, train_ms, optimizer_ms, other_ms, tokens_per_s]
    - [generate_floor_ratio, score_floor_ratio, train_floor_ratio, optimizer_floor_ratio]
    - [generate_peak_gib, score_peak_gib, train_peak_gib, optimizer_peak_gib]
