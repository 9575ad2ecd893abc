"""What the kernels refuse."""


class UnsupportedModel(ValueError):
    """The message names what cannot be run."""
