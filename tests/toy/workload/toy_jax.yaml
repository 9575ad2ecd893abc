# @package _global_
defaults:
  - _self_
  - /model: tiny

workload:
  _target_: toy_workload.JaxToy
  name: toy_jax
  backend: bench.backends.jax
  baseline: plain
  implementations:
    plain: {_target_: toy_jax.plain, _partial_: true}
    hoards: {_target_: toy_jax.hoards, _partial_: true, enabled: false}
    lazy: {_target_: toy_jax.Lazy, enabled: false}
    deafens: {_target_: toy_jax.deafens, _partial_: true, enabled: false}
    recompiles: {_target_: toy_jax.recompiles, _partial_: true, enabled: false}
    exhausts: {_target_: toy_jax.exhausts, _partial_: true, enabled: false}
    segfaults: {_target_: toy_jax.segfaults, _partial_: true, enabled: false}
