"""Names and digests files, writes them whole or not at all, and finds the ones that ship."""

import hashlib
import os
import re
import secrets
from functools import partial
from pathlib import Path

MAX_NAME_LENGTH = 100


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text)[:MAX_NAME_LENGTH]


def short_digest(content: bytes) -> str:
    """Returns the digest that stands for code or an input file in a result."""
    return hashlib.sha256(content).hexdigest()[:10]


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    draft = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def shipped_folder(name: str) -> Path:
    """A wheel has `conf` and `sweeps` inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
