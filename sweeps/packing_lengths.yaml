description: Padding, buckets and packs, on short and on long completions
set:
  workload: sequence_packing
  only: [padded, bucketed, bucketed_same_kernels, packed]
grid:
  workload.lengths: [high_variance, random]
