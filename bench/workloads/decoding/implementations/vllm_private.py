"""Every use of a private name of vLLM, or of PyTorch on its behalf."""

from importlib import import_module
from typing import Any


def shut_down(llm: Any) -> None:
    """Ends an engine in this process, so that its memory can be freed and another can start."""
    llm.apply_model(_forget_reloading)
    llm.llm_engine.engine_core.shutdown()  # vLLM 0.36 needs none of what follows
    # Until it has run, this holds the engine's weights, which then outlive a collection.
    llm.llm_engine._finalizer()
    # A model that derives from another, as Qwen3 does, has two hooks, and that call removes one.
    # The other would hold the weights and the pool. Hooks work only while an engine starts.
    hooks = import_module("torch._dynamo.convert_frame")._bytecode_hooks
    for key, hook in list(hooks.items()):
        if hook.__module__.startswith("vllm."):
            del hooks[key]
    # The pool dies with this engine's CUDA graphs, and PyTorch refuses to capture into it again.
    type(import_module("vllm.platforms").current_platform)._global_graph_pool = None


def _forget_reloading(model: Any) -> None:
    """After `reload_weights`, vLLM's records of the layers keep them and the pool alive.

    Another engine's records must stay, since TRL reloads its weights at every step.
    """
    records = import_module("vllm.model_executor.model_loader.reload.layerwise").LAYERWISE_INFO
    for layer in model.modules():
        records.pop(layer, None)
