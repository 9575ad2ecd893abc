# @package _global_
defaults:
  - _self_
  - /model: tiny                # none of it is used

seq_len: 1600                   # additions in the kernel's chain, of 3.5 ns each on an H100
seed: 0

workload:
  _target_: bench.workloads.calibration.Calibration
  name: calibration
  description: A kernel of known length, to test the timers against CUPTI.
  backend: bench.backends.torch
  baseline: chain
  axes: [seq_len, seed]

  graph: true                   # time replays of a CUDA graph; else plain calls, between events
  repeats: 8                    # of the kernel in one call; times are for one

  time_unit: us
  glossary:
    seq_len: the additions in the kernel's chain
    do_bench_ms: the same call, timed by Triton's do_bench
    do_bench_cudagraph_ms: the same call, timed by Triton's do_bench_cudagraph
    torch_benchmark_ms: the same call, timed by torch.utils.benchmark

  tables:
    - [kernel_ms, do_bench_ms, do_bench_cudagraph_ms, torch_benchmark_ms]

  implementations:
    chain:
      _target_: bench.workloads.calibration.chain.add_one_by_one
      _partial_: true
      requires: [triton>=3.6]
      device: gpu
    host_chain:
      _target_: bench.workloads.calibration.host_chain.add_one_by_one
      _partial_: true
      device: cpu
