import gc
import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState, GradientState


def forget():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def own_accelerator(monkeypatch):
    """Accelerate keeps a trainer's device and precision for the whole process."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # it would take most of a tiny run's time
    with mock.patch.dict(os.environ):
        forget()
        yield
        forget()
