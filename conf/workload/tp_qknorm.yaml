# @package _global_
defaults:
  - _self_
  - /model: minimax_m2

batch_size: ${if_tiny:16,1024}  # tokens
dtype: bf16
seed: 0

workload:
  _target_: bench.workloads.tp_qknorm.TpQkNorm
  name: tp_qknorm
  description: The RMS norm of queries and keys whose heads are split over ranks.
  backend: bench.backends.torch
  baseline: three_step
  axes: [batch_size, dtype, seed]

  eps: 1.0e-6
  layers: 8                     # in one graph, each with its own buffers; times are for one

  time_unit: us
  glossary:
    batch_size: the tokens that are normalised
    median_ms: the median time of one layer; memory is that of all layers
    gb_per_s: one read and one write of a rank's queries and keys, divided by the time
    tokens_per_s: the tokens that one layer normalises in a second
    occupancy: the blocks of SGLang's kernel on each of the GPU's multiprocessors

  tables:
    - [gb_per_s, tokens_per_s, occupancy]

  implementations:
    three_step:
      _target_: bench.workloads.tp_qknorm.implementations.three_step.ThreeStep
    three_step_compiled:
      _target_: bench.workloads.tp_qknorm.implementations.three_step.ThreeStep
      compiled: true
      gpu_options:              # Inductor's
        combo_kernels: true     # q and k in one launch
        triton.enable_pdl: true
        coordinate_descent_tuning: true
    sglang_three_step: &sglang
      _target_: bench.workloads.tp_qknorm.implementations.sglang_three_step.SglangThreeStep
      requires: [sglang>=0.5.23]
      install: >-
        python -m venv .venv-sglang && .venv-sglang/bin/pip install '.[sglang]'  # in rlsweep's clone
      device: gpu
    sglang_fused:
      <<: *sglang
      _target_: bench.workloads.tp_qknorm.implementations.sglang_fused.SglangFused
    fused:
      _target_: bench.workloads.tp_qknorm.implementations.fused.Fused
      requires: [triton>=3.6]
      device: gpu
