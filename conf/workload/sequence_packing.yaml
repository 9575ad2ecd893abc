# @package _global_
defaults:
  - _self_
  - /model: deepseek_r1_distill_qwen_1_5b

batch_size: ${if_tiny:4,16}     # prompts in a step
dtype: auto                     # of the arithmetic: bf16, or fp32 on a device with no bf16 GEMM
seed: 0

workload:
  _target_: bench.workloads.sequence_packing.SequencePacking
  name: sequence_packing
  description: A GRPO training step in JAX on uneven lengths, packed or padded.
  backend: bench.backends.jax
  baseline: padded
  axes: [batch_size, dtype, seed]

  lengths: high_variance        # or random, or a file of your own
  lengths_column: null          # a heading or a number from 1, where the file has several
  prompt_lengths_column: null   # likewise; none ignores the file's
  lengths_tokenizer: null       # a hub name or a folder, where the file has the completions' text
  generations: ${if_tiny:4,8}   # completions for each prompt
  prompt_len: ${if_tiny:4,8}
  prompt_limit: ${if_tiny:16,1024}
  response_limit: ${if_tiny:48,1024}
  pack_tokens: ${if_tiny:64,4096}   # for each shard of fsdp
  micro_batch: ${if_tiny:2,8}   # prompts at once; fewer where they would not fit

  beta: 0.001                   # 0 leaves out the reference model
  epsilon: 0.2
  temperature: 0.6
  off_policy: false             # sequences have old_logprobs, so that the clip acts
  param_dtype: fp32             # or bf16, in which updates of 1e-6 vanish
  remat: block                  # of Tunix's model; or layer, or none
  flash_attention: false        # Tunix's, for TPUs
  flash_block: 512

  glossary:
    batch_size: the prompts in a step
    tokens_per_s: the real tokens, prompts included, divided by the time of the step
    padding_share: the share of padding in the positions that the policy ran on
    trained_tokens: the completion tokens that reached the loss

  tables:
    - [tokens_per_s, padding_share, mfu, trained_tokens, compile_ms]

  implementations:
    padded:
      _target_: bench.workloads.sequence_packing.implementations.rows.Padded
      requires: &tunix [google-tunix>=0.1.7, flax, optax]
    bucketed:
      _target_: bench.workloads.sequence_packing.implementations.rows.Bucketed
      buckets: ${if_tiny:2,6}
      tokens: null              # in a micro-batch, for each shard of fsdp; null is all that fit
      requires: *tunix
    bucketed_same_kernels:
      _target_: bench.workloads.sequence_packing.implementations.same_kernels.BucketedSameKernels
      buckets: ${if_tiny:2,6}
      tokens: 12288             # at most, in a micro-batch, for each shard of fsdp
      wave: 8                   # micro-batches that pass through a layer before the next
      requires: *tunix
    packed:
      _target_: bench.workloads.sequence_packing.implementations.packed.Packed
      wave: 8                   # packs that pass through a layer before the next
      requires: *tunix
      cpu_caveat: on a CPU its attention computes masked blocks, so buckets can be faster
    tunix_learner:
      _target_: bench.workloads.sequence_packing.implementations.learner.Learner
      requires: *tunix
    tunix_learner_packed:
      _target_: bench.workloads.sequence_packing.implementations.learner.Learner
      packing: true
      requires: *tunix
      known_issue: >-
        in Tunix 0.1.7 a pack gets no causal mask without flash attention, is averaged as one
        sequence, and counts as a micro-batch
