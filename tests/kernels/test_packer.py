import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.workloads.lengths.draw import draw_lengths
from rlsweep import TrainSequence, pack_lengths, pack_sequences

SIZES = st.lists(st.tuples(st.integers(1, 20), st.integers(1, 44)), min_size=1, max_size=80)


def numbered(sizes):
    """No token occurs twice."""
    ends = np.cumsum(sizes).reshape(-1, 2) + 1
    return [
        TrainSequence(np.arange(middle - prompt, middle), np.arange(middle, end), index + 1.0)
        for index, ((prompt, _), (middle, end)) in enumerate(zip(sizes, ends, strict=True))
    ]


@given(st.lists(st.integers(1, 100), max_size=300), st.integers(100, 900), st.integers(1, 8))
def test_every_sequence_lands_once_in_a_pack_with_room(lengths, capacity, multiple):
    packs = pack_lengths(lengths, capacity, multiple)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in pack) <= capacity for pack in packs)
    assert len(packs) % multiple == 0


@given(SIZES, st.sampled_from([64, 96, 1000]), st.integers(1, 4))
def test_every_token_lands_once_with_its_position_target_and_weight(sizes, capacity, multiple):
    sequences = numbered(sizes)
    packs = pack_sequences(sequences, capacity, multiple)
    real = packs.segments > 0
    assert sorted(packs.tokens[real]) == list(range(1, np.sum(sizes) + 1))
    assert packs.tokens.shape[1] <= capacity and len(packs.tokens) % multiple == 0
    assert np.count_nonzero(packs.weights) == sum(completion for _, completion in sizes)
    for sequence in sequences:
        ((row, start),) = np.argwhere(packs.tokens == sequence.prompt[0])
        own = (row, packs.segments[row] == packs.segments[row, start])
        assert list(packs.tokens[own]) == [*sequence.prompt, *sequence.completion]
        assert list(packs.positions[own]) == list(range(len(sequence)))
        counted = packs.weights[own] > 0
        assert list(packs.targets[own][counted]) == list(sequence.completion)
        assert set(packs.advantages[own][counted]) == {sequence.advantage}
        assert packs.weights[own].sum() == pytest.approx(1 / len(sequences))


@pytest.mark.parametrize("name", ["high_variance", "random"])
@pytest.mark.parametrize("shards", [1, 4])
def test_nine_tokens_in_ten_are_real_in_few_shapes(name, shards):
    shapes = set()
    for seed in range(20):
        lengths = draw_lengths(name, 128, 8, 1024, seed)
        sizes = np.stack([lengths.prompts, lengths.completions], axis=1)
        packs = pack_sequences(numbered(sizes), 4096, shards)
        assert np.mean(packs.segments > 0) >= 0.9
        shapes.add(packs.tokens.shape[1])
    assert len(shapes) <= 5


def test_a_hundred_thousand_sequences_land_in_full_packs():
    lengths = draw_lengths("random", 100_000, 8, 1024, 0).totals
    packs = pack_lengths(lengths.tolist(), 4096)
    assert np.array_equal(np.sort(np.concatenate(packs)), np.arange(100_000))
    assert lengths.sum() / len(packs) / max(lengths[pack].sum() for pack in packs) > 0.98


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (
            TrainSequence(np.ones(5), np.ones(60), 1),
            "sequence 1 has 65 tokens, and a pack holds 64",
        ),
        (TrainSequence(np.ones(0), np.ones(6), 1), "sequence 1 has an empty prompt"),
        (TrainSequence(np.ones(2), np.ones(6), 1, np.ones(5)), "5 old log-probabilities for 6"),
    ],
)
def test_what_cannot_be_packed_whole_is_refused(sequence, message):
    with pytest.raises(ValueError, match=message):
        pack_sequences([*numbered([(1, 1)]), sequence], 64)


def test_the_packer_imports_no_framework():
    code = "import sys; from rlsweep import pack_sequences; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "torch", "hydra"} & set(modules)
