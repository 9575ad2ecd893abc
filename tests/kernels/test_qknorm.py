"""The kernel alone, and its exchange between ranks that one process plays."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from bench import Unavailable
from bench.workloads.tp_qknorm.implementations.fused import Fused
from rlsweep import FusedQKNorm
from rlsweep.kernels.qknorm.exchange import Exchange

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
triton_exchange = pytest.importorskip("rlsweep.kernels.qknorm.triton_exchange")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPS = 0.01


def draw(tokens, q_width, k_width, dtype=torch.float32):
    """q and k as slices of one projection."""
    projected = torch.randn(tokens, q_width + 2 * k_width) * torch.randn(tokens, 1).exp()
    q, k, _ = projected.to(DEVICE, dtype).split([q_width, k_width, k_width], 1)
    return [q, k, *(torch.randn(width).to(DEVICE, dtype) for width in (q_width, k_width))]


def plain(q, k, q_weight, k_weight):
    pairs = ((q, q_weight), (k, k_weight))
    return [torch.rms_norm(x.float(), weight.shape, weight.float(), EPS) for x, weight in pairs]


def shards(tensors, rank, world_size):
    return [tensor.chunk(world_size, -1)[rank] for tensor in tensors]


def ranks(world_size, max_tokens, timeout_s=20.0):
    """With plain tensors in place of symmetric memory."""
    mailboxes = torch.zeros(world_size, 2, max_tokens, world_size, 2, device=DEVICE).long()
    addresses = torch.tensor([mailbox.data_ptr() for mailbox in mailboxes], device=DEVICE)
    norms = [FusedQKNorm(None, max_tokens, EPS) for _ in mailboxes]
    for rank, norm in enumerate(norms):
        calls, late = (torch.zeros(size, device=DEVICE).int() for size in (max_tokens, 1))
        norm._exchange = Exchange(rank, mailboxes[rank], addresses, calls, late, timeout_s)
    return norms


def words(whole, world_size, call):
    """[tokens, sender, q or k], as the mailbox holds them."""
    sums = [x.unflatten(1, (world_size, -1)).square().sum(2) for x in whole[:2]]
    return torch.stack(sums, 2).view(torch.int32).long() + (call << 32)


@triton.jit
def plain_post(Words, sums, calls, active):
    tl.store(
        Words, sums.to(tl.int32, bitcast=True).to(tl.int64) + (calls.to(tl.int64) << 32), active
    )


@triton.jit
def plain_collect(Words, calls, active, Late, blame, timeout_ms):
    word = tl.load(Words, active, other=0)
    sums = word.to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(active & (word >> 32 != calls), float("nan"), sums)


@pytest.fixture(autouse=True)
def seeded_and_without_assembly(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":  # the interpreter runs no PTX
        monkeypatch.setattr(triton_exchange, "post", plain_post)
        monkeypatch.setattr(triton_exchange, "collect", plain_collect)


@pytest.mark.parametrize(
    "shape", [(1, 6144, 1024), (19, 768, 128), (3, 50, 7), (2, 16384, 1), (0, 8, 8)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_one_rank_works_in_place_and_leaves_v_alone(shape, dtype, tolerance):
    inputs = draw(*shape, dtype)
    projected = inputs[0]._base
    expected = torch.cat([*plain(*inputs), projected[:, sum(shape[1:]) :]], 1)
    found = FusedQKNorm(None, 32, EPS)(*inputs)
    assert found[0] is inputs[0] and found[1] is inputs[1]
    assert_close(projected.float(), expected, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize(("world_size", "rank"), [(2, 0), (3, 2), (8, 5), (16, 1)])
def test_a_rank_reads_its_peers_sums_and_sends_its_own(world_size, rank):
    """Calls differ in their tokens, so rows differ in which slot is next."""
    norms, calls = ranks(world_size, 150), torch.zeros(150, device=DEVICE).long()
    for tokens in (150, 3, 70):
        whole, rows = draw(tokens, 192, 96), torch.arange(tokens, device=DEVICE)
        calls[rows] += 1
        expected, slots = shards(plain(*whole), rank, world_size), (calls[rows] % 2, rows)
        sent = words(whole, world_size, calls[rows, None, None])
        others = (torch.arange(world_size, device=DEVICE) != rank)[:, None]
        norms[rank]._exchange.mailbox[slots] = sent * others
        assert_close(list(norms[rank](*shards(whole, rank, world_size))), expected)
        for peer in norms:
            found = peer._exchange.mailbox[slots][:, rank]
            assert (found - sent[:, rank]).abs().max() <= 8  # in the sums' last bits


@pytest.mark.gpu
def test_ranks_that_really_run_at_once_agree_over_many_calls():
    norms, streams = ranks(4, 64), [torch.cuda.Stream() for _ in range(4)]
    layers = [draw(int(torch.randint(1, 65, ())), 1024, 256) for _ in range(100)]
    expected = [plain(*whole) for whole in layers]
    ranks(4, 64, timeout_s=1e-3)[0](*shards(draw(2, 1024, 256), 0, 4))  # loading waits for the GPU
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for whole in layers:
        for rank in torch.randperm(4).tolist():
            with torch.cuda.stream(streams[rank]):
                torch.cuda._sleep(int(torch.randint(1_000_000, ())))
                norms[rank](*shards(whole, rank, 4))
    torch.cuda.synchronize()
    assert_close([whole[:2] for whole in layers], expected)
    for norm in norms:
        norm.raise_if_late()


@pytest.mark.gpu
def test_the_wait_for_a_silent_peer_ends_in_nan_and_names_it():
    (norm, _), whole = ranks(2, 5000, timeout_s=0.05), draw(5000, 256, 64)
    norm._exchange.mailbox[1] = words(whole, 2, call=-1)  # what was left two calls ago
    q, k = norm(*shards(whole, 0, 2))
    assert q.isnan().all() and k.isnan().all()
    with pytest.raises(TimeoutError, match=r"rank 1 did not send its sums in 0\.05 s"):
        norm.raise_if_late()


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q[0], "q: must be"),
        (1, lambda k: k[1:], "k: must be"),
        (2, lambda weight: weight[1:], r"q_weight: must be \[8\]"),
        (1, lambda k: k.T.contiguous().T, "contiguous"),
        (0, lambda q: q.long(), "floating"),
        (3, lambda weight: weight.requires_grad_(), "no backward"),
    ],
)
def test_bad_arguments_are_named(index, change, message):
    inputs = draw(4, 8, 4)
    inputs[index] = change(inputs[index])
    with pytest.raises(ValueError, match=message):
        FusedQKNorm(None, 4)(*inputs)


def test_tensors_on_the_cpu_are_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="q: is on cpu"):
        FusedQKNorm(None, 4)(*(tensor.cpu() for tensor in draw(4, 8, 4)))


def test_the_limits_are_named():
    with pytest.raises(ValueError, match="max_tokens is 3"):
        FusedQKNorm(None, 3)(*draw(4, 8, 4))
    with pytest.raises(ValueError, match="at most 32768 wide"):
        FusedQKNorm(None, 3)(*draw(1, 32768, 4))


@pytest.mark.parametrize(
    ("hip", "peer", "message"),
    [
        (None, ("here", "b", []), None),
        (None, ("here", "a", ["c"]), None),  # two ranks on one GPU
        (None, ("here", "c", []), "rank 0's GPU has no peer access to rank 1's"),
        (None, ("here", "b", ["a"]), "rank 1's GPU has no peer access to rank 0's"),
        (None, ("there", "b", []), "must be on one node, and spans here, there"),
        ("7.0", ("here", "b", []), "ROCm"),
    ],
)
def test_ranks_that_cannot_reach_each_other_are_refused(hip, peer, message, monkeypatch):
    """This rank has the GPU a, which reaches b and not c."""

    def gather(ranks, own, group):
        ranks[:] = own, peer

    for name, value in {
        "socket.gethostname": lambda: "here",
        "torch.version.hip": hip,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.device_count": lambda: 3,
        "torch.cuda.get_device_properties": lambda index: SimpleNamespace(uuid="abc"[index]),
        "torch.cuda.can_device_access_peer": lambda own, other: other == 1,
        "torch.distributed.get_world_size": lambda group: 2,
        "torch.distributed.all_gather_object": gather,
        "rlsweep.kernels.qknorm.exchange.symmetric_memory": Mock(side_effect=OSError("goes on")),
    }.items():
        monkeypatch.setattr(name, value)
    with pytest.raises(ValueError if message else OSError, match=message or "goes on"):
        FusedQKNorm("group", 4)
    with pytest.raises(Unavailable if message else OSError, match=message or "goes on"):
        Fused().setup("group", SimpleNamespace(q_width=8, k_width=8, world_size=2, tokens=4, eps=0))
