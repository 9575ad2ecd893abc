"""The private parts of JAX that the harness uses."""

from functools import partial

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def has_started_devices() -> bool:
    return xla_bridge.backends_are_initialized()


def keep_gloo_on(host: str) -> None:
    """Gloo would listen on the host name's address, and JAX has no setting for that."""
    assert distributed.global_state.client
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    xla_bridge.register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, gloo))
