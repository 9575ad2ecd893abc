description: Vocabulary chunks of the chunked losses, in one table with Liger
set:
  workload: grpo_loss
  only: [eager, trl_chunked, chunked_compiled_step, liger, liger_triton]
  +workload.implementations.trl_chunked.variants: {chunk: [1024, 4096, 8192]}
  +workload.implementations.chunked_compiled_step.variants: {chunk: [1024, 4096, 8192]}
