import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlsweep.trl.packs import KEYS_PER_TOKEN, Pack, Row, divide_packs, plan_packs, read_rows

CPU, WIDTH = torch.device("cpu"), 6
PROMPTS = [[1], [2], [1, 2], [1, 3], [4, 5, 6], list(range(40))]
ROWS = st.lists(
    st.builds(
        Row,
        st.sampled_from(PROMPTS).map(np.array),
        st.lists(st.integers(0, 9), max_size=WIDTH).map(lambda ids: np.array(ids, np.int64)),
    ),
    min_size=1,
    max_size=30,
)


@given(ROWS)
def test_each_target_sees_exactly_the_tokens_before_it_in_its_row(rows):
    pack = Pack(rows, WIDTH, CPU)
    query_starts, key_starts = pack.starts.tolist()
    assert query_starts[-1] == pack.tokens.shape[1] and min(np.diff(query_starts)) > 0
    places = pack.spread(torch.arange(1, len(pack.targets) + 1)) - 1
    for (prompt, completion), own in zip(rows, places.tolist(), strict=True):
        assert own[len(completion) :] == [-1] * (WIDTH - len(completion))
        for step, place in enumerate(own[: len(completion)]):
            span = query_starts.index(own[0])
            later = query_starts[span + 1] - 1 - place
            seen = pack.keys[key_starts[span] : key_starts[span + 1] - later]
            assert pack.tokens[0, seen].tolist() == [*prompt, *completion[:step]]
            assert pack.positions[0, seen].tolist() == list(range(len(prompt) + step))
            assert (seen[-1], pack.targets[place]) == (place, completion[step])


@given(ROWS, st.integers(1, 4), st.integers(0, 3))
def test_packs_hold_every_row_once_and_stay_within_a_micro_batch(rows, micro_batch_rows, more):
    max_tokens = micro_batch_rows * (max(len(row.prompt) for row in rows) + WIDTH)
    packs = plan_packs(rows, max_tokens)
    number = min(len(packs) + more, len(rows))
    packs = divide_packs(packs, number)
    assert len(packs) == number and sorted(np.concatenate(packs)) == list(range(len(rows)))
    for members in packs:
        pack = Pack([rows[index] for index in members], WIDTH, CPU)
        assert pack.tokens.shape[1] <= max_tokens
        assert len(pack.keys) <= KEYS_PER_TOKEN * max_tokens


def test_a_step_of_real_size_computes_each_prompt_once_in_few_packs():
    source = np.random.default_rng(0)
    lengths = source.lognormal(np.log(307), 0.7, 128).clip(2, 1024).astype(int)
    groups = source.permutation(128) // 8
    rows = [
        Row(np.full(256, group), np.arange(n)) for group, n in zip(groups, lengths, strict=True)
    ]
    packs = [Pack([rows[i] for i in members], 1024, CPU) for members in plan_packs(rows, 8 * 1280)]
    assert sum(pack.tokens.shape[1] for pack in packs) == 16 * 255 + lengths.sum()
    assert len(packs) <= 7


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="a prompt has no tokens"):
        read_rows(torch.ones(2, 3).long(), torch.tensor([[1, 1, 1], [0, 0, 1]]), 1)
