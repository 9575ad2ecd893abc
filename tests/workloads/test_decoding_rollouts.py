"""Many groups, uneven lengths, and their floor, scoring and check."""

from statistics import mean, median

import pytest
import torch
from torch.testing import assert_close

from bench.core.check import explain_failures
from bench.core.errors import InputError
from bench.core.shape import Shape
from bench.run.plan import plan_points
from bench.workloads.decoding.implementations.graph import Graph
from bench.workloads.decoding.implementations.hf import Generate
from bench.workloads.decoding.problem import DecodingProblem
from bench.workloads.decoding.work import decoding_work
from tests.planted.decoding import Plain, verdict

UNEVEN = (
    "model=tiny", "workload.num_prompts=3", "workload.prompt_len=5", "workload.lengths=long_tail",
    "workload.temperature=1",
)  # fmt: skip


def point_of(*overrides):
    return plan_points(["workload=rollout", *overrides], multirun=False)[0].point


def lengths_of(*overrides):
    point = point_of(*overrides)
    return point.workload.completion_lengths(point)


def outputs_of(problem, decoder, probe=False):
    decoder.setup(*problem.setup_arguments())
    return (problem.prepare_probe if probe else problem.prepare)(decoder)()


@pytest.mark.parametrize(("setting", "length"), [("prompt_len=7", 7), ("prompt=one two", 2)])
def test_each_group_has_a_prompt_of_its_own(setting, length):
    point = point_of("model=tiny", "workload.num_prompts=3", f"workload.{setting}")
    prompts = DecodingProblem(point, "cpu").prompts
    assert prompts.shape == (12, length)
    assert prompts.unique_consecutive(dim=0, return_counts=True)[1].tolist() == [4, 4, 4]


def test_a_long_tail_has_its_median_and_seeds_only_reorder_it():
    usual = ["workload.num_prompts=32", "workload.lengths=long_tail"]
    first, second = (lengths_of(*usual, f"seed={seed}") for seed in (0, 1))
    assert (len(first), median(first), max(first)) == (256, 205, 1024)
    assert mean(first) == pytest.approx(290, abs=5)
    assert first != second and sorted(first) == sorted(second)
    assert set(lengths_of(*usual, "workload.lengths_median=9", "workload.lengths_sigma=0")) == {9}
    assert lengths_of() is None


def test_lengths_from_a_file_and_an_edit_is_another_point(tmp_path):
    file = tmp_path / "lengths.csv"
    usual = ["model=tiny", f"workload.lengths={file}"]
    file.write_text("prompt_len,completion_len\n900,3\n900,16\n900,1\n900,7\n")
    before = point_of(*usual).identity()
    assert lengths_of(*usual) == [3, 16, 1, 7]
    file.write_text("3\n17\n")
    with pytest.raises(InputError, match=r"lengths.csv:2: 17 is beyond workload.new_tokens=16"):
        point_of(*usual)
    file.write_text("3\n9\n5\n")
    assert point_of(*usual).identity() != before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num_prompts=0", "workload.num_prompts=0"),
        ("num_prompts=1000000", "workload.num_prompts=1000000"),
        ("prompt_len=0", "workload.prompt_len=0"),
        ("prompt_len=8190", "beyond the 8192 positions"),
        ("lengths=longtail", "is no file, nor fixed or long_tail"),
        ("lengths_column=2", "is for a file, not for fixed"),
        ("lengths_median=0", "workload.lengths_median=0"),
        ("lengths_sigma=nan", "workload.lengths_sigma=nan"),
        ("score_rows=-1", "workload.score_rows=-1"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(InputError, match=message):
        point_of("model=tiny", f"workload.{setting}")


def test_the_floor_shares_prompts_and_retires_rows():
    shape, prompts, lengths = Shape.of(point_of("model=tiny").model), [10, 10, 7, 7], [2, 6, 3, 1]
    token_bytes, weight_bytes = 2 * 2 * 2 * 16 * 2, 2 * (shape.active_parameters + 2000 * 64)
    cached, flops = [], 0
    for step in range(1, 6):
        live = [row for row, length in enumerate(lengths) if length > step]
        cached.append(sum({prompts[row] for row in live}) + step * len(live))
        flops += sum(shape.forward_flops(1, 1, prompts[row] + step) for row in live)
    work = decoding_work(shape, 2, prompts, lengths, group_size=2, scored=False)
    decode = work.phases["decode"]
    assert (work.counts, decode.steps, decode.flops) == ({"tokens": 12}, 5, flops)
    assert decode.bytes_moved == 5 * weight_bytes + sum(cached) * token_bytes
    assert work.phases["prefill"].flops == shape.forward_flops(17, 2, 55 + 28)
    assert work.bytes_resident == 2 * shape.parameters + max(cached) * token_bytes


def test_setup_is_not_told_the_lengths():
    problem = DecodingProblem(point_of(*UNEVEN), "cpu")
    assert problem.request.lengths and problem.setup_arguments()[1].lengths is None


def test_a_decoder_that_ignores_the_lengths_passes_and_only_useful_tokens_count():
    problem = DecodingProblem(point_of(*UNEVEN, "workload.lengths_sigma=0.5"), "cpu")
    assert max(problem.request.lengths) < problem.request.new_tokens
    assert verdict(problem, Plain()) is None
    scored = problem.metrics(outputs_of(problem, Plain()))["scored_tokens"]
    assert scored == sum(problem.request.lengths)


def test_what_follows_a_rows_end_is_ignored():
    problem = DecodingProblem(point_of(*UNEVEN), "cpu")

    def spoil(out, request):
        ended = torch.arange(request.new_tokens) >= torch.tensor(request.lengths)[:, None]
        tokens, logprobs = (
            out.tokens.masked_fill(ended, -1),
            out.logprobs.masked_fill(ended, torch.nan),
        )
        return out._replace(tokens=tokens, logprobs=logprobs)

    decoder = Plain()
    decoder.parts["finish"] = spoil
    assert verdict(problem, decoder) is None


def test_rows_of_uneven_lengths_that_draw_alike_are_caught():
    problem = DecodingProblem(point_of(*UNEVEN, "workload.num_prompts=1", "batch_size=8"), "cpu")
    assert "the same unlikely tokens" in verdict(problem, Plain("one_draw_for_all"))


def test_scoring_in_chunks_gives_the_same_scores_from_smaller_passes():
    scores, rows = {}, []
    for count in ("null", 5, 0):
        point = point_of(*UNEVEN, "dtype=fp32", f"workload.score_rows={count}")
        problem = DecodingProblem(point, "cpu")
        problem.model.register_forward_hook(lambda model, ids, out: rows.append(len(ids[0])))
        scores[count] = outputs_of(problem, Graph()).scores
        assert ("score" in point.workload.work(point).phases) == bool(count)
    assert (rows, scores[0]) == ([12, 5, 5, 2], None)
    assert_close(scores[5], scores["null"])


@pytest.fixture
def many_rows(monkeypatch):
    monkeypatch.setattr("bench.workloads.decoding.calls.MAX_FULL_LOGITS", 0)
    return DecodingProblem(point_of(*UNEVEN, "batch_size=12", "workload.score_rows=0"), "cpu")


@pytest.mark.parametrize("decoder", [Generate, Graph, Plain])
def test_of_many_rows_a_sample_returns_logits(many_rows, decoder):
    outputs = outputs_of(many_rows, decoder(), probe=True)
    assert explain_failures(many_rows.check(outputs)) is None
    assert many_rows._reference.expect.cache_info().misses < 12
    if decoder is not Plain:  # which knows only `wants_logits`
        lengths = [many_rows.request.lengths[row] for row in outputs.logit_rows]
        assert (len(outputs.logits), min(lengths), max(lengths)) == (8, 1, 16)
        outputs.logits[3, 0] *= 2
        assert "logits" in explain_failures(many_rows.check(outputs))


def test_a_fault_outside_the_sample_is_caught(many_rows):
    outputs = outputs_of(many_rows, Graph(), probe=True)
    row = next(row for row in range(36) if row not in outputs.logit_rows)
    outputs.logprobs[row, many_rows.request.lengths[row] - 1] -= 1
    assert "logprobs" in explain_failures(many_rows.check(outputs))
