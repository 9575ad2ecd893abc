"""What the kernels refuse."""


class UnsupportedModel(ValueError):
    """The message names what cannot be run."""


class UnsupportedDevice(ValueError):
    """The message says what the GPUs lack."""
