# @package _global_
defaults:
  - /decoders
  - _self_
  - /model: qwen2_5_1_5b

batch_size: ${if_tiny:4,8}      # the group
dtype: ${if_tiny:bf16,auto}     # auto: bf16, or fp32 on a device with no bf16 GEMM

workload:
  _target_: bench.workloads.decoding.Rollout
  name: rollout
  description: Sampling groups of completions with their log-probs, as RL trainers do.
  axes: [batch_size, dtype, seed]

  new_tokens: ${if_tiny:16,1024}
  prompt: >-
    A tank holds 1200 litres and is empty at noon. One pipe fills it at 45 litres a minute, while a
    leak drains 9 litres a minute. After 20 minutes the leak is sealed, and a second pipe, which
    gives 15 litres a minute, is opened as well. At what time is the tank full, and how many litres
    were lost through the leak? Reason step by step, check your result, and give the final answer
    on a line of its own.
  num_prompts: 1        # each has a group of its own; those after the first are random tokens
  prompt_len: null      # a number makes all prompts random tokens of that length
  lengths: fixed        # where rows end: fixed at new_tokens, long_tail, or a file of your own
  lengths_column: null  # a heading or a number from 1, where the file has several
  lengths_tokenizer: null  # a hub name or a folder, where the file has the completions' text
  lengths_median: ${if_tiny:4,205}  # of long_tail, which is log-normal
  lengths_sigma: 0.9
  score_rows: null      # rows in one scoring pass; null is all, and 0 turns scoring off

  glossary:
    batch_size: the completions in each prompt's group
    score_ms: the time of the trainer's forward pass over the completions
    logprob_gap: the mean gap between the decoder's log-probs and the scorer's, which biases training
    model_loaded_gib: the memory of the weights
    before_generating_gib: the memory in use before generating, with any cache that is kept
    after_generating_gib: the memory in use after generating
    after_forward_gib: the memory in use after the scoring pass, with its activations

  tables:
    - [generate_ms, score_ms, prefill_ms, decode_step_ms, decode_floor_ratio, tokens_per_s, logprob_gap]
    - [model_loaded_gib, before_generating_gib, after_generating_gib, after_forward_gib, reserved_pool_gib, peak_memory_gib]
