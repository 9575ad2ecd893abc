"""Several nodes: two launchers, each with a torchrun agent of its own, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bench.core.errors import InputError
from bench.run.pool.ranks import nodes
from bench.run.worker import wire
from tests.launching import free_ports, wait_until
from tests.planted_norms import QUICK, faulty

SECRET = "known to both nodes"


def start_nodes(desk, stack, *arguments):
    arguments += ("hardware.nnodes=2", f"hardware.rdzv_endpoint=127.0.0.1:{free_ports(1)[0]}")
    return [
        stack.enter_context(
            desk.start(*arguments, f"hardware.node_rank={node}", usual=QUICK, RLSWEEP_SECRET=SECRET)
        )
        for node in (0, 1)
    ]


def test_two_agents_give_one_result_and_restart_together(desk):
    chosen = [*faulty("segfaults"), "only=[three_step,segfaults]"]
    with ExitStack() as stack:
        leader, follower = map(desk.finish, start_nodes(desk, stack, *chosen))
    assert (leader.returncode, follower.returncode) == (1, 0)
    assert desk.verdicts() == {
        "three_step": ("ok", None),
        "segfaults": ("crashed", "rank 1: the worker was killed by SIGSEGV (first call)"),
    }
    (result,) = desk.results()
    assert [seat["node"] for seat in result["provenance"]["topology"]["ranks"]] == [0, 1]
    assert (result["point"]["hardware.world_size"], result["point"]["hardware.nnodes"]) == (2, 2)
    assert SECRET not in str(result)
    desk.await_no_process()


def test_a_lost_node_is_named_and_stalls_nothing(desk):
    with ExitStack() as stack:
        arguments = [
            *faulty("sleeps", rank=3),
            "only=[three_step,sleeps]",
            "timeout_s=4",
            "hardware.world_size=4",
        ]
        leader, follower = start_nodes(desk, stack, *arguments)
        wait_until((desk.folder / "asleep").exists)
        follower.kill()
        assert desk.finish(leader).returncode == 1
    assert desk.verdicts()["three_step"] == ("crashed", "node 1 has left the launch (starting)")
    assert desk.verdicts()["sleeps"][1].startswith("rank 3: ran past 4 s")
    (result,) = desk.results()
    assert [seat["node"] for seat in result["provenance"]["topology"]["ranks"]] == [0, 0, 1, 1]
    desk.await_no_process()


def test_strangers_and_misfits_are_turned_away_and_the_right_node_still_joins(monkeypatch):
    monkeypatch.setattr(nodes, "start_server", lambda backend: None)
    address = ("127.0.0.1", free_ports(1)[0])

    def lead():
        with nodes.gather_nodes(2, address, SECRET, lambda address: None) as gathered:
            return len(gathered.followers)

    with ThreadPoolExecutor() as pool:
        leader = pool.submit(lead)
        with pytest.raises(InputError, match="RLSWEEP_SECRET: differs"):
            nodes.follow(1, address, "some other secret")
        with socket.create_connection(address) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(InputError, match=r"node_rank=2: node 0 waits only for \[1\]"):
            nodes.follow(2, address, SECRET)
        with wire.connect(address, SECRET, (1, "other code")) as connection:
            assert "its rlsweep differs" in str(connection.recv())
        assert nodes.follow(1, address, SECRET)
        assert leader.result() == 1


def test_a_host_name_that_stands_for_loopback_is_warned_of(monkeypatch, capsys):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.1.1", *a, **k))
    for name in ("127.0.1.1", "first"):
        with nodes.gather_nodes(1, (name, 0), SECRET, lambda address: None):
            warning = capsys.readouterr().err
        assert (f"{name} is 127.0.1.1 on node 0" in warning) == (name == "first")


def test_neither_side_waits_for_ever(monkeypatch):
    monkeypatch.setattr(nodes, "start_server", lambda backend: None)
    monkeypatch.setattr(nodes, "JOIN_LIMIT_S", 0.1)
    address = ("127.0.0.1", free_ports(1)[0])
    with pytest.raises(InputError, match="node 0 does not answer"):
        nodes.follow(1, address, SECRET)
    with pytest.raises(InputError, match="node 1 did not come"):
        nodes.gather_nodes(2, address, SECRET, lambda address: None).__enter__()
    with socket.create_server(address), pytest.raises(InputError, match="cannot listen"):
        nodes.gather_nodes(2, address, SECRET, lambda address: None).__enter__()
