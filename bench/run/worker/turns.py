"""Shares the device with the worker of another launch, as `rlsweep ab` asks."""

import socket

from bench.run.messages import Send, Step
from bench.run.worker.group import RankGroup

SAMPLE, DONE = b"s", b"d"


def await_turn(address: str, request: bytes, send: Send, group: RankGroup) -> None:
    """Returns when the other worker is idle. It then stays so until this one asks again.

    A request for a SAMPLE is granted in turns. DONE is granted once neither wants any more.
    """
    send(Step("waiting for the other side"))
    if not group.rank:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(request)
            connection.recv(1)
    group.gather(None)
