"""Every use of a private name of vLLM, or of PyTorch on its behalf."""

from importlib import import_module
from typing import Any


def shut_down(llm: Any) -> None:
    """Ends an engine in this process, so that its memory can be freed and another can start.

    vLLM 0.36 needs only the first call.
    """
    llm.llm_engine.engine_core.shutdown()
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
