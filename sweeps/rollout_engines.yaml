description: Our decoder against serving engines, from one group to many with uneven lengths
set:
  workload: rollout
  workload.temperature: 1.0
  workload.score_rows: 0
  only: [graph, vllm, sglang, hf_continuous]
  workload.baseline: vllm
  measure.samples: 6
  measure.warmup: 1
parts:
  - set: {model: qwen2_5_1_5b}
  - set: {model: qwen2_5_1_5b, workload.num_prompts: 32, workload.prompt_len: 256}
  - set: {workload.num_prompts: 32, workload.lengths: long_tail}
    grid:
      model: [qwen2_5_1_5b, qwen3_4b, llama3_8b]
      workload.prompt_len: [256, 2048]
