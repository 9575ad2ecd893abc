# @package _global_
defaults:
  - /decoders
  - _self_
  - /model: opt_6_7b

seq_len: ${if_tiny:32,1024}     # of each prompt
batch_size: ${if_tiny:2,32}
dtype: fp16

workload:
  _target_: bench.workloads.decoding.Generation
  name: generation
  description: Greedy decoding of a batch of long prompts, by prefill and by step.
  axes: [seq_len, batch_size, dtype, seed]

  new_tokens: ${if_tiny:8,20}
  prompts: random               # random, wikitext, or the path of a text file
  dataset: Salesforce/wikitext  # where wikitext is: a hub name, or a folder with a copy
  ragged: false                 # rows after the first get a random prompt length

  glossary:
    seq_len: the tokens in each prompt
    batch_size: the prompts that are decoded together

  tables:
    - [prefill_ms, prefill_floor_ratio, decode_step_ms, decode_floor_ratio, tokens_per_s, reserved_pool_gib]
