"""Writes that leave either the old file or the whole new one."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
