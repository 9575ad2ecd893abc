description: QK-norm from 1 to 16384 tokens; the ranks start once
set: {workload: tp_qknorm, model: minimax_m2, hardware: multi_gpu}
grid:
  batch_size: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
