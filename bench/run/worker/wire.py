"""Connects the launcher to ranks and other nodes. Pickles pass once both ends know the secret."""

import socket
import struct
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from bench.core.result import Status

SECRET_VARIABLE = "RLSWEEP_SECRET"
READ_LIMIT_S = 30  # for the rest of a message, so that a stranger's silence stalls nothing

Address = tuple[str, int]

# To a rank's relay. Anything else is passed on to the rank.
PROBE, DUMP_STACK, STOP = b"probe", b"dump", b"stop"


@dataclass(frozen=True)
class Share:
    """A rank's part of a gather. The answer is the list of all parts."""

    value: Any


@dataclass(frozen=True)
class Failure:
    """A rank's failure. The answer is what the row says, and whether the others are lost."""

    status: Status
    reason: str


@dataclass(frozen=True)
class Ended:
    code: int | None


@dataclass(frozen=True)
class Progress:
    """The answer to a probe. The rank with the least is the one that the others wait for."""

    counts: tuple[int, ...]


def listen(address: Address) -> socket.socket:
    family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)


def accept(listener: socket.socket, secret: str) -> tuple[Connection, Any] | None:
    """Returns a caller and its greeting, or None for one that does not know the secret."""
    connection = _connection(listener.accept()[0])
    try:
        deliver_challenge(connection, secret.encode())
        answer_challenge(connection, secret.encode())
        return connection, connection.recv()
    except (AuthenticationError, EOFError, OSError):
        connection.close()
        return None


def connect(address: Address, secret: str, greeting: object) -> Connection:
    """Raises OSError, EOFError or AuthenticationError."""
    connection = _connection(socket.create_connection(address, READ_LIMIT_S))
    answer_challenge(connection, secret.encode())
    deliver_challenge(connection, secret.encode())
    connection.send(greeting)
    return connection


def hear(connection: Connection) -> Any:
    """Returns the next message, however long it takes to begin."""
    connection.poll(None)
    return connection.recv()


def _connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", READ_LIMIT_S, 0))
    # A node that loses power closes nothing.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, READ_LIMIT_S)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, READ_LIMIT_S // 3)
    return Connection(link.detach())
