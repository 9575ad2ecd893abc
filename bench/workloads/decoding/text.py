"""Prompts from text: a chat message, wikitext-2, or a user's file."""

import re
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench.core.errors import InputError, describe
from bench.core.files import short_digest
from bench.core.hub import load_tokenizer
from bench.core.model import ModelConfig
from bench.workloads.decoding.source import weights_source

RANDOM, WIKITEXT = "random", ("wikitext", "wikitext2", "wikitext-2")
MAX_FILE_BYTES = 64 * 2**20
PIECE_CHARACTERS = 2**16  # tokenised at a time, so that only what the prompts need is
_WORD = re.compile(r"[A-Za-z]{1,12}|\S")


class Vocabulary(NamedTuple):
    size: int
    source: str | None  # of the real tokenizer


class _File(NamedTuple):
    text: str
    digest: str


def vocabulary_of(model: ModelConfig) -> Vocabulary:
    return Vocabulary(model.vocab_size, weights_source(model))


def encode(text: str, vocabulary: Vocabulary, with_special: bool = False) -> list[int]:
    """Random weights need no download: each word, digit and sign is hashed to an id."""
    if vocabulary.source is None:
        pieces = (word.encode(errors="replace") for word in _WORD.findall(text))
        return [zlib.crc32(piece) % vocabulary.size for piece in pieces]
    tokenizer = load_tokenizer(vocabulary.source)
    return list(tokenizer.encode(text, add_special_tokens=with_special, verbose=False))


@lru_cache(maxsize=64)
def chat_tokens(prompt: str, vocabulary: Vocabulary) -> Sequence[int]:
    """As a user's turn, where the tokenizer has a chat template."""
    if not prompt.strip():
        raise InputError("workload.prompt: is empty")
    tokenizer = vocabulary.source and load_tokenizer(vocabulary.source)
    if not (tokenizer and tokenizer.chat_template):
        return encode(prompt, vocabulary, with_special=True)
    turn = [{"role": "user", "content": prompt}]
    chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return encode(chat, vocabulary)


class Corpus:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._tokens: list[int] = []
        self._pieces: Iterator[list[int]] = (
            encode(text[start : start + PIECE_CHARACTERS], vocabulary)
            for start in range(0, len(text), PIECE_CHARACTERS)
        )

    def at_least(self, count: int) -> Sequence[int]:
        """Its first tokens; fewer only where it has no more."""
        while len(self._tokens) < count and (piece := next(self._pieces, None)) is not None:
            self._tokens += piece
        return self._tokens


def file_digest(prompts: str) -> str | None:
    """None where the prompts come from no file."""
    return None if prompts.lower() in (RANDOM, *WIKITEXT) else _read_file(prompts).digest


def open_corpus(prompts: str, dataset: str, vocabulary: Vocabulary) -> Corpus:
    return _open_corpus(prompts, file_digest(prompts), dataset, vocabulary)


@lru_cache(maxsize=8)
def _open_corpus(prompts: str, digest: str | None, dataset: str, vocabulary: Vocabulary) -> Corpus:
    text = _read_file(prompts).text if digest else _read_wikitext(dataset)
    if not text.strip():
        raise InputError(f"workload.prompts={prompts}: is empty")
    return Corpus(text, vocabulary)


def _read_file(name: str) -> _File:
    try:
        file = Path(name).expanduser()
        if not file.is_file():
            raise InputError(f"workload.prompts={name}: is no file, nor random or wikitext")
        status = file.stat()
        if status.st_size > MAX_FILE_BYTES:
            raise InputError(f"workload.prompts={name}: is over {MAX_FILE_BYTES // 2**20} MiB")
        return _read_version(file, (status.st_ino, status.st_mtime_ns, status.st_size))
    except UnicodeDecodeError:
        raise InputError(f"workload.prompts={name}: is not UTF-8 text; save it as that") from None
    except (OSError, RuntimeError) as error:
        raise InputError(f"workload.prompts={name}: cannot be read: {describe(error)}") from None


@lru_cache(maxsize=2)
def _read_version(file: Path, stamp: object) -> _File:
    text = file.read_text(encoding="utf-8-sig")
    return _File(text, short_digest(text.encode()))


def _read_wikitext(dataset: str) -> str:
    if not find_spec("datasets"):
        raise InputError("workload.prompts=wikitext: needs datasets: pip install datasets")
    import datasets

    datasets.disable_progress_bars()
    try:
        return "".join(datasets.load_dataset(dataset, "wikitext-2-raw-v1", split="test")["text"])
    except Exception as error:  # of many kinds, from three libraries
        raise InputError(f"workload.dataset={dataset}: cannot be read: {describe(error)}") from None
