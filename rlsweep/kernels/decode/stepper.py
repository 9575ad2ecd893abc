"""A decode step that is ready to repeat: on a GPU, as the replay of a CUDA graph."""

import torch
from torch import Tensor

from rlsweep.kernels.decode.forward import Forward
from rlsweep.kernels.decode.sampling import Sampling


class Stepper:
    """Making one overwrites the state, so it comes before the prefill."""

    def __init__(self, forward: Forward, sampling: Sampling) -> None:
        self.forward, self.sampling = forward, sampling
        self._graph: torch.cuda.CUDAGraph | None = None
        if forward.weights.embedding.is_cuda:
            self._capture()

    def __call__(self) -> Tensor:
        """The step's logits, which the next step may overwrite."""
        if self._graph is None:
            return self.forward.step(self.sampling)
        self._graph.replay()
        return self._logits

    def _capture(self) -> None:
        self.forward.state.positions.zero_()
        self.forward.state.steps.zero_()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # compiles the kernels
            self.forward.step(self.sampling)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # On another stream, cuBLAS takes its workspace from the graph's own pool, which outlasts
        # torch.compile's freeing of workspaces. A trainer's other threads may use CUDA meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self._logits = self.forward.step(self.sampling)
        self._graph = graph
