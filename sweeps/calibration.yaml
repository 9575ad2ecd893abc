description: Our timers and three others against CUPTI, on kernels from microseconds to milliseconds
set: {workload: calibration, hardware: single_gpu, only: chain, profile: true, measure.energy_s: 0}
parts:
  - set: {workload.repeats: 8}      # a short graph, as tp_qknorm has by default
    grid: {seq_len: [1100, 14000, 42500, 280000]}
  - zip:                            # a graph of some milliseconds
      seq_len: [1100, 14000, 42500, 280000]
      workload.repeats: [1024, 256, 64, 16]
  - set: {workload.graph: false, workload.repeats: 1}
    grid: {seq_len: [1100, 14000, 42500, 280000, 2800000]}
