"""The machines of a launch. Node 0 plans and saves; the others run torchrun when it says so."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection

from bench.core.command import EXIT_FAILED, warn
from bench.core.errors import InputError, describe
from bench.core.hardware import HardwareConfig
from bench.run.identity import own_code
from bench.run.output.progress import say
from bench.run.pool.clock import awake_s
from bench.run.pool.forked import RELEASE_LIMIT_S, start_server, wait_for
from bench.run.pool.interface import WorkerDied
from bench.run.pool.ranks.torchrun import RankOrder, explain_end, start_torchrun
from bench.run.worker import wire

JOIN_LIMIT_S = 600
POLL_S = 0.2
MIN_SECRET_LENGTH = 16


@dataclass(frozen=True)
class Nodes:
    """The nodes that have joined. By default, there is only this machine."""

    host: str = "127.0.0.1"
    secret: str = field(default_factory=secrets.token_hex)
    followers: Sequence[Connection] = ()  # from node 1 on
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))

    @contextmanager
    def running(self, order: RankOrder) -> Iterator[Callable[[], None]]:
        """Runs torchrun on the order's nodes. What it yields raises WorkerDied if one has ended."""
        followers = self.followers[: order.nnodes - 1]

        def require_agents() -> None:
            if agent.has_news(0):
                raise WorkerDied(explain_end(agent))
            for node, follower in enumerate(followers, 1):
                with _blaming(node):
                    if follower.poll():
                        raise WorkerDied(f"node {node}: {follower.recv()}")

        with ExitStack() as stack:
            for node, follower in enumerate(followers, 1):
                with _blaming(node):
                    follower.send(order)
                stack.callback(_dismiss, follower)
            agent = stack.enter_context(start_torchrun(order, 0, self.secret))
            yield require_agents


def gather_for(hardware: Sequence[HardwareConfig]) -> AbstractContextManager[Nodes]:
    """Waits for enough nodes for the largest point."""

    def announce(address: wire.Address) -> None:
        say(f"Waiting for the other nodes at {address[0]}:{address[1]}.")

    count = max(found.nnodes for found in hardware)
    if count == 1:
        return nullcontext(Nodes())
    return gather_nodes(count, hardware[0].endpoint, _shared_secret(), announce)


def follow_node_0(hardware: HardwareConfig) -> int:
    """Runs the whole launch of any other node, and returns its exit code."""
    address, secret = hardware.endpoint, _shared_secret()
    say(f"Following node 0 at {hardware.rdzv_endpoint}, which shows and saves the results.")
    if follow(hardware.node_rank, address, secret):
        return 0
    print("error: node 0 stopped before the end of the launch", file=sys.stderr)
    return EXIT_FAILED


def _shared_secret() -> str:
    secret = os.environ.get(wire.SECRET_VARIABLE, "")
    if len(secret) < MIN_SECRET_LENGTH:
        raise InputError(
            f"hardware.nnodes: set {wire.SECRET_VARIABLE} to the same text of at least "
            f"{MIN_SECRET_LENGTH} characters on every node; whoever knows it can run code there"
        )
    return secret


@contextmanager
def gather_nodes(
    count: int, address: wire.Address, secret: str, announce: Callable[[wire.Address], None]
) -> Iterator[Nodes]:
    """Waits on node 0 for the others. Raises InputError if they do not come."""
    followers: dict[int, Connection] = {}
    deadline_s = awake_s() + JOIN_LIMIT_S
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(wire.listen(address))
        except OSError as error:
            raise _bad_endpoint(address, f"node 0 cannot listen there ({error.strerror})") from None
        name, address = address[0], listener.getsockname()[:2]
        if ip_address(address[0]).is_loopback and name not in (address[0], "localhost"):
            warn(
                f"{name} is {address[0]} on node 0, which no other machine can reach; "
                "mend its /etc/hosts, or outside Slurm give hardware.rdzv_endpoint as an address"
            )
        announce(address)
        while missing := [node for node in range(1, count) if node not in followers]:
            if not wait_for([listener], None, deadline_s - awake_s()):
                raise _bad_endpoint(address, f"node {missing[0]} did not come in {JOIN_LIMIT_S} s")
            if caller := wire.accept(listener, secret):
                connection, (node, code) = caller
                stack.enter_context(connection)
                if refusal := _refusal(node, code, missing):
                    connection.send(refusal)
                else:
                    followers[node] = connection
        listener.close()
        yield Nodes(address[0], secret, [followers[node] for node in sorted(followers)])
        for follower in followers.values():
            with suppress(OSError):
                follower.send(None)


def follow(node: int, address: wire.Address, secret: str) -> bool:
    """Runs torchrun whenever node 0 says so. Returns whether node 0 finished its launch."""
    start_server(None)
    with _reach(node, address, secret) as leader, suppress(EOFError, OSError):
        while order := wire.hear(leader):
            if isinstance(order, InputError):
                raise order
            with start_torchrun(order, node, secret) as agent:
                while not leader.poll(POLL_S):
                    if agent.has_news(0):
                        leader.send(explain_end(agent))
                        break
                wire.hear(leader)  # its dismissal
            leader.send(None)
        return True
    return False


def _reach(node: int, address: wire.Address, secret: str) -> Connection:
    deadline_s = time.monotonic() + JOIN_LIMIT_S  # `awake_s` would take a slow try for a pause.
    while True:
        try:
            return wire.connect(address, secret, (node, own_code()))
        except AuthenticationError:
            raise InputError(f"{wire.SECRET_VARIABLE}: differs from node 0's") from None
        except (EOFError, OSError) as error:
            if time.monotonic() > deadline_s:
                raise _bad_endpoint(address, f"node 0 does not answer: {describe(error)}") from None
        time.sleep(POLL_S)


def _refusal(node: int, code: str, missing: Sequence[int]) -> InputError | None:
    if node not in missing:
        return InputError(f"hardware.node_rank={node}: node 0 waits only for {list(missing)}")
    if code != own_code():
        return InputError(f"hardware.node_rank={node}: its rlsweep differs from node 0's")
    return None


def _dismiss(follower: Connection) -> None:
    """Waits until its torchrun has ended."""
    with suppress(EOFError, OSError):
        follower.send(None)
        while wait_for([follower], None, RELEASE_LIMIT_S) and follower.recv():
            pass


@contextmanager
def _blaming(node: int) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise WorkerDied(f"node {node} has left the launch") from None


def _bad_endpoint(address: wire.Address, cause: str) -> InputError:
    return InputError(f"hardware.rdzv_endpoint={address[0]}:{address[1]}: {cause}")
