"""Opens a file by its suffix: Parquet, NumPy's, or text, which may be compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import describe
from bench.workloads.lengths.delimited import parse_delimited
from bench.workloads.lengths.records import has_content, parse_json, table_of
from bench.workloads.lengths.table import BadLine, Table

MAX_BYTES = 64 * 2**20  # on disk, and again once unpacked
MAX_ROWS = 2**22  # of a binary file, where a row can take a byte or less
BATCH_ROWS = 256
PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SUFFIXES = ("", ".csv", ".tsv", ".txt", ".json", ".jsonl")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def files_of(path: Path) -> list[Path]:
    """A folder stands for its Parquet files, since TRL writes one for each step."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.suffix.lower() in PARQUET_SUFFIXES)
    return [path] if path.is_file() else []


def read_table(files: Sequence[Path]) -> Table:
    _require_small(sum(file.stat().st_size for file in files))
    if {*PARQUET_SUFFIXES} & {*map(str.lower, files[0].suffixes)}:  # also pandas' .parquet.gzip
        return table_of(enumerate(_parquet_records(files), 1), has_lines=False)
    if files[0].suffix.lower() == ".npy":
        return table_of(enumerate(_array_records(files[0]), 1), has_lines=False)
    lines = _read_text(files[0]).split("\n")
    first = next(filter(has_content, lines), "").lstrip()
    return parse_json(lines) if first.startswith(("{", "[")) else parse_delimited(lines)


def _require_small(size: int, rows: int = 0) -> None:
    if size > MAX_BYTES:
        raise BadLine(0, f"is over {MAX_BYTES // 2**20} MiB; keep fewer rows, or only the lengths")
    if rows > MAX_ROWS:
        raise BadLine(0, f"has more than {MAX_ROWS} rows; keep a sample of them")


def _read_text(file: Path) -> str:
    opener = OPENERS.get(file.suffix.lower())
    try:
        with (opener or open)(file, "rt", encoding="utf-8-sig") as stream:
            text: str = stream.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        suffix = Path(file.stem if opener else file).suffix.lower()
        if suffix in TEXT_SUFFIXES:
            raise BadLine(0, "is not UTF-8 text; save it as CSV UTF-8") from None
        raise BadLine(
            0, f"{suffix} files are not read; save it as CSV UTF-8, JSON, .parquet or .npy"
        ) from None
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise BadLine(0, f"cannot be unpacked: {describe(error)}") from None
    _require_small(len(text))
    return text


def _parquet_records(files: Sequence[Path]) -> Iterator[Any]:
    """In batches, because a small file can unpack to any size."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    size = rows = 0
    for file in files:
        try:
            with ParquetFile(file) as source:
                _require_small(size, rows := rows + source.metadata.num_rows)
                for batch in source.iter_batches(BATCH_ROWS, use_threads=False):
                    _require_small(size := size + batch.nbytes)
                    yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise BadLine(0, f"{file.name} is not whole Parquet: {describe(error)}") from None


def _array_records(file: Path) -> list[Any]:
    try:
        array = np.lib.format.open_memmap(file, "r").squeeze()  # this never unpickles
    except ValueError as error:
        raise BadLine(0, f"is no array of numbers from numpy.save: {describe(error)}") from None
    _require_small(0, array.size)
    if array.ndim > 1 or array.dtype.kind not in "iuf":
        raise BadLine(0, f"holds {array.dtype} of shape {array.shape}; save one row of lengths")
    return list(array.reshape(-1).tolist())
