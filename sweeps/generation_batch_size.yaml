description: Decode step and throughput against batch size
set: {workload: generation, model: opt_6_7b}
grid:
  batch_size: [1, 2, 4, 8, 16, 32, 64]
