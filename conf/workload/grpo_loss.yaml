# @package _global_
defaults:
  - _self_
  - /model: qwen3_4b

seq_len: ${if_tiny:128,4096}
batch_size: ${if_tiny:2,1}
dtype: ${if_tiny:bf16,auto}     # auto: bf16, or fp32 on a device with no bf16 GEMM
seed: 0

workload:
  _target_: bench.workloads.grpo_loss.GrpoLoss
  name: grpo_loss
  description: The GRPO loss with the LM head, forward and backward, from hidden states.
  backend: bench.backends.torch
  baseline: eager
  axes: [seq_len, batch_size, dtype, seed]

  prompt_fraction: 0.5          # the masked start of each row
  ragged: false                 # rows after the first get a random completion length
  zero_advantage_fraction: 0.0  # the share of rows, rounded down, whose advantage is zero
  logit_scale: 2.0              # the logits' standard deviation, before any bias or soft cap
  drop_masked: true             # peers drop masked tokens before the GEMM, inside the timed call

  temperature: 1.0
  epsilon_low: 0.2
  epsilon_high: 0.2
  beta: 0.0                     # the weight of the k3 KL term
  loss_type: grpo               # grpo, bnpo, dr_grpo or dapo
  importance_level: token       # token or sequence
  max_completion_length: null   # dr_grpo's constant; by default the longest completion
  num_items_in_batch: null      # dapo's normaliser; by default twice the batch's tokens

  implementations:
    eager:
      _target_: bench.workloads.grpo_loss.implementations.plain.eager
      _partial_: true
    compiled:
      _target_: bench.workloads.grpo_loss.implementations.plain.compiled
      mode: default
    trl_chunked:
      _target_: bench.workloads.grpo_loss.implementations.trl.chunked
      _partial_: true
      chunk: 65536              # vocabulary entries; the fastest on an H100
      requires: [trl>=1.16]
    chunked_compiled_step:
      _target_: bench.workloads.grpo_loss.implementations.chunked.compiled_step
      chunk: 32768
    chunked_compiled:
      _target_: bench.workloads.grpo_loss.implementations.chunked.compiled_loop
      chunk: 32768
      enabled: false            # compiles slowly
    liger:
      _target_: bench.workloads.grpo_loss.implementations.liger.FusedLinear
      chunk: 1                  # rows of the batch
      compiled: true
      autocast: true            # in bf16, as trainers call it
      requires: [liger-kernel>=0.8.1, transformers>=5]
    liger_triton:
      _target_: bench.workloads.grpo_loss.implementations.liger.on_logits
      _partial_: true
      requires: [liger-kernel>=0.8.1, transformers>=5]
      device: gpu
    liger_scaled_ce:
      _target_: bench.workloads.grpo_loss.implementations.liger.ScaledCrossEntropy
      accumulate_fp32: false
      requires: [liger-kernel>=0.8.7, transformers>=5]
      enabled: false            # on Hopper it needs liger-kernel[cutedsl]
    cce:
      _target_: bench.workloads.grpo_loss.implementations.cce.loss
      _partial_: true
      filter_eps: auto          # any keyword of its linear_cross_entropy can be added
      requires: [cut-cross-entropy>=25.1.1]
      device: gpu
      known_issue: >-
        by default it sums its gradients in 16 bits; install its newer source from
        github.com/apple/ml-cross-entropy, and add +workload.implementations.cce.accum_e_fp32=true
        or .impl=cce_exact
    fused:
      _target_: bench.workloads.grpo_loss.implementations.fused.loss
      _partial_: true
      accumulate_fp32: false
      chunk_tokens: null
    fused_no_tma:
      _target_: bench.workloads.grpo_loss.implementations.fused.loss
      _partial_: true
      accumulate_fp32: false
      chunk_tokens: null
      tma: false
      enabled: false            # `fused` as it runs on GPUs before Hopper
    fused_logprobs:
      _target_: bench.workloads.grpo_loss.implementations.fused.through_logprobs
      _partial_: true
      entropy: true             # as trainers log it; any other of its keywords can be added
      enabled: false
