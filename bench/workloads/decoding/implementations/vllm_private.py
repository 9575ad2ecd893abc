"""Every use of a private name of vLLM."""

from importlib import import_module
from typing import Any


def shut_down(llm: Any) -> None:
    """Ends an engine in this process, so that its memory can be freed and another can start.

    vLLM 0.36 needs only the first call.
    """
    llm.llm_engine.engine_core.shutdown()
    # Until it has run, this holds the engine's weights, which then outlive a collection.
    llm.llm_engine._finalizer()
    # The pool dies with this engine's CUDA graphs, and PyTorch refuses to capture into it again.
    type(import_module("vllm.platforms").current_platform)._global_graph_pool = None
