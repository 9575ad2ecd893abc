# @package _global_
# What the workloads rollout and generation share.
seed: 0

workload:
  backend: bench.backends.torch
  baseline: hf

  temperature: 0.0    # 0 is greedy
  top_k: 0            # 0 keeps all tokens
  top_p: 1.0
  show_text: false    # print the completions; needs model.weights=pretrained

  implementations:
    hf:
      _target_: bench.workloads.decoding.implementations.hf.Generate
      requires: [transformers>=5]
    hf_flash:
      _target_: bench.workloads.decoding.implementations.hf.Generate
      attention: flash_attention_2
      requires: [transformers>=5, flash-attn>=2.8]
      install: pip install --no-build-isolation 'transformers>=5' flash-attn
      device: gpu
    hf_static:
      _target_: bench.workloads.decoding.implementations.hf.Generate
      compile_mode: reduce-overhead
      requires: [transformers>=5]
    flash_attn: &flash_attn
      _target_: bench.workloads.decoding.implementations.flash.FlashGpt
      cuda_graph: false
      # Its model imports the last three, which its package does not bring.
      requires: [transformers>=5, flash-attn>=2.8, fused-dense-lib, sentencepiece, torchvision]
      install: >-
        pip install --no-build-isolation 'transformers>=5' flash-attn sentencepiece torchvision
        'git+https://github.com/Dao-AILab/flash-attention@v2.8.3#subdirectory=csrc/fused_dense_lib'
      device: gpu
    flash_attn_graph:
      <<: *flash_attn
      cuda_graph: true
    graph:
      _target_: bench.workloads.decoding.implementations.graph.Graph
      requires: [transformers>=5]
    # The engines reserve a pool of memory and take long to start, so they run only where named.
    vllm:
      _target_: bench.workloads.decoding.implementations.vllm_engine.Vllm
      pool_gib: null    # null holds every row at its limit, as far as there is room
      requires: [transformers>=5, vllm>=0.26]
      device: gpu
      enabled: false
    sglang:
      _target_: bench.workloads.decoding.implementations.sglang_engine.Sglang
      pool_gib: null
      requires: [sglang>=0.5.23]
      install: >-
        python -m venv .venv-sglang && .venv-sglang/bin/pip install '.[sglang]'  # in rlsweep's clone
      enabled: false
    hf_continuous:
      _target_: bench.workloads.decoding.implementations.hf_continuous.ContinuousBatching
      attention: null   # null is flash_attention_2 on a GPU in 16 bits, and else sdpa
      pool_gib: null
      requires: [transformers>=5.12]
      enabled: false
