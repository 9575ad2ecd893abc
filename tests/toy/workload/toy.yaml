# @package _global_
defaults:
  - _self_
  - /model: tiny

seq_len: 8
batch_size: 1
seed: 0

workload:
  _target_: toy_workload.Toy
  name: toy
  backend: toy_backend
  baseline: plain
  axes: [seq_len, batch_size, seed]
  implementations:
    plain: {_target_: toy_kernels.double, _partial_: true}
