description: The OPT family; those that cannot fit are oom by estimate
set: {workload: generation, batch_size: 8}
grid:
  model: [opt_125m, opt_350m, opt_1_3b, opt_2_7b, opt_6_7b, opt_13b, opt_30b, opt_66b]
