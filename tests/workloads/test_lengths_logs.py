"""Lengths from what pandas, NumPy and trainers write."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from bench.core.errors import InputError
from bench.run.plan import plan_points
from bench.workloads.lengths.file import read_lengths
from tests.language_models import save_checkpoint
from tests.planted import only

SERIES = pd.Series([312, 298, 298, 7])
FRAME = pd.DataFrame({"step": [1, 1, 2, 2], "length": SERIES})
TEXTS = ["w1 w2\n```\nw3\n```", "42", "", "w1, w2; w3"]
TOKENS = [5, 1, 1, 5]  # the tokenizer splits at blanks and signs


def read(path, column=None, **options):
    return read_lengths(str(path), column, None, 1024, 100, **options)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("series.csv", SERIES.to_csv),
        ("series.csv", lambda path: SERIES.to_csv(path, index=False)),
        ("series.json", SERIES.to_json),
        ("frame.csv.gz", FRAME.to_csv),
        ("frame.csv.xz", FRAME.to_csv),
        ("frame.PARQUET", FRAME.to_parquet),
        ("frame.parquet.gz", lambda path: FRAME.to_parquet(path, compression="gzip")),
        ("sizes.csv", FRAME.groupby("length", as_index=False, sort=False).size().to_csv),
        ("tally.csv", lambda path: path.write_text("length,num_sequences\n312,1\n298,2\n7,1")),
        ("frame.jsonl.bz2", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        *(
            (f"{orient}.json", lambda path: FRAME.to_json(path, orient=path.stem, indent=2))
            for orient in ("records", "columns", "index", "split")
        ),
        ("integers.npy", lambda path: np.save(path, SERIES.astype(np.uint16))),
        ("floats.npy", lambda path: np.save(path, SERIES.to_numpy(float)[:, None])),
        ("counts.csv", FRAME.length.value_counts(sort=False).to_csv),
        ("counts.csv", SERIES.value_counts(sort=False).to_csv),
        ("counts.parquet", FRAME.length.value_counts(sort=False).to_frame().to_parquet),
    ],
)
def test_each_format_gives_the_lengths_and_the_digest_of_plain_text(tmp_path, name, write):
    write(tmp_path / name)
    found = read(tmp_path / name)
    assert (found.completions.tolist(), found.digest) == (SERIES.tolist(), "c0fd202ee7")
    assert found.notes[0].endswith(": 4 lengths, median 298, longest 312.")


WRITERS = {
    "log.parquet": pd.DataFrame.to_parquet,
    "log.csv": lambda frame, path: frame.to_csv(path, index=False),
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", [list, np.array])
def test_lists_of_ids_count_by_their_size(tmp_path, name, kind):
    ids = {"prompt_ids": [[8, 9], [9]], "completion_ids": [[5, 5, 5], range(900)]}
    columns = {key: [kind(row) for row in rows] for key, rows in ids.items()}
    WRITERS[name](pd.DataFrame({"step": [1, 2], **columns}), tmp_path / name)
    found = read(tmp_path / name)
    assert (found.prompts.tolist(), found.completions.tolist()) == ([2, 1], [3, 900])


def test_a_row_may_hold_a_group_and_a_mask_counts_its_ones(tmp_path):
    group = {"prompt_len": 4, "completion_mask": [[1, 0, 0], [1, 1, 1]]}
    (tmp_path / "log").write_text(json.dumps(group))
    found = read(tmp_path / "log", "completion_mask")
    assert (found.prompts.tolist(), found.completions.tolist()) == ([4, 4], [1, 3])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "turn",
    [
        str,
        lambda text: [{"role": "assistant", "content": text}],
        lambda text: [json.dumps({"role": "assistant", "content": text})],  # of mixed types
    ],
)
def test_trls_completions_count_by_their_tokens(tmp_path, tokenizer, name, turn):
    log = {"prompt": [turn("w7 w8")] * 4, "completion": [*map(turn, TEXTS)], "reward_len": 3}
    WRITERS[name](pd.DataFrame(log), tmp_path / name)
    found = read(tmp_path / name, tokenizer=tokenizer)
    assert (found.prompts.tolist(), found.completions.tolist()) == ([2] * 4, TOKENS)


@pytest.mark.parametrize("other", ["think_length", "tool_tokens", "length_bonus", "eos_token"])
def test_a_count_of_something_else_yields_to_the_completions(tmp_path, tokenizer, other):
    pd.DataFrame({"completion": TEXTS, other: 2}).to_csv(tmp_path / "texts")
    assert read(tmp_path / "texts", tokenizer=tokenizer).completions.tolist() == TOKENS
    (tmp_path / "ids").write_text(json.dumps({"completion_ids": [5, 6, 7], other: 2}))
    assert read(tmp_path / "ids").completions.tolist() == [3]


@pytest.mark.parametrize("heading", ["Qwen Max - response_length", "episode_length", "n,length"])
def test_a_column_of_lengths_is_found_beside_the_steps(tmp_path, heading):
    (tmp_path / "a").write_text(f"{'Step,' * (',' not in heading)}{heading}\n1,312\n2,298")
    assert read(tmp_path / "a").completions.tolist() == [312, 298]


@pytest.mark.parametrize(
    "text",
    [
        "Step,run-1 - train/num_tokens\n1,312\n2,598",
        "Step,run-1 - response_length_p95\n1,312\n2,400",
        "problem,answer\n2+2,4\n3*4,12",
    ],
)
def test_statistics_and_answers_are_not_taken_for_lengths(tmp_path, text):
    (tmp_path / "a").write_text(text)
    with pytest.raises(InputError, match="cannot tell which column has the lengths"):
        read(tmp_path / "a")


def test_a_table_of_texts_alone_has_a_header(tmp_path, tokenizer):
    code = "w1;\n\tw2;\n\tw3;\n" * 9
    pd.DataFrame({"prompt": "w1", "completion": [*TEXTS, code]}).to_csv(tmp_path / "a", index=False)
    assert read(tmp_path / "a", tokenizer=tokenizer).completions.tolist() == [*TOKENS, 54]


def test_a_folder_is_its_parquet_files_and_a_new_one_changes_it(tmp_path):
    FRAME[:3].to_parquet(tmp_path / "completions_00001.parquet")
    assert read(tmp_path).completions.tolist() == [312, 298, 298]
    FRAME[3:].to_parquet(tmp_path / "completions_00002.parquet")
    assert read(tmp_path).completions.tolist() == [312, 298, 298, 7]


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.pkl", FRAME.to_pickle, ".pkl files are not read; save it as CSV"),
        ("a.feather", FRAME.to_feather, ".feather files are not read"),
        ("a.npy", lambda path: np.save(path, np.array([None])), "is no array of numbers"),
        ("a.npy", lambda path: path.write_bytes(b""), "is no array of numbers"),
        ("a.npy", lambda path: np.save(path, np.ones((2, 3))), "holds float64 of shape (2, 3)"),
        ("a.parquet", FRAME.to_csv, "a.parquet is not whole Parquet"),
        ("a.parquet", (-FRAME).to_parquet, "row 1: -312 is negative"),
        ("a.gz", lambda path: path.write_bytes(gzip.compress(b"5\n")[:-9]), "cannot be unpacked"),
        ("a.gz", lambda path: path.write_bytes(gzip.compress(b"5\n" * 9000)), "is over"),
        ("a.parquet", pd.DataFrame({"completion": ["w" * 99] * 999}).to_parquet, "is over"),
    ],
)
def test_an_unusable_file_gets_the_cause(tmp_path, monkeypatch, name, write, message):
    monkeypatch.setattr("bench.workloads.lengths.formats.MAX_BYTES", 9000)
    write(tmp_path / name)
    with pytest.raises(InputError) as error:
        read(tmp_path / name)
    assert str(error.value).startswith(f"{tmp_path / name}: {message}")


@pytest.mark.parametrize("workload", ["rollout", "sequence_packing"])
def test_the_tokenizer_is_a_setting(tmp_path, tokenizer, workload):
    def point_of(*overrides):
        return plan_points([f"workload={workload}", "model=tiny", *overrides], False)[0].point

    pd.DataFrame({"completion": TEXTS}).to_parquet(file := tmp_path / "log.parquet")
    point = point_of(f"workload.lengths={file}", f"workload.lengths_tokenizer={tokenizer}")
    assert point.workload.describe_inputs(point) == (
        f"Completions are the tokens in column completion of {file}: "
        "4 lengths, median 3, longest 5.",
    )
    assert "workload.lengths_tokenizer" not in point_of().identity()
    with pytest.raises(InputError, match="lengths_tokenizer: is for a file"):
        point_of(f"workload.lengths_tokenizer={tokenizer}")
    with pytest.raises(InputError, match=f"lengths_tokenizer={tmp_path}: no usable tokenizer"):
        point_of(f"workload.lengths={file}", f"workload.lengths_tokenizer={tmp_path}")


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_launch_says_which_column_it_took(launch, tmp_path, dry_run):
    (file := tmp_path / "a.csv").write_text("step,length\n1,3\n2,9\n")
    usual = ["workload=rollout", only("hf_flash"), f"workload.lengths={file}"]
    run = launch(*usual, f"dry_run={dry_run}")
    assert f"Completions are column length of {file}: 2 lengths, median 6, longest 9." in run.out
