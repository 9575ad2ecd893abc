import errno

import pytest

from bench.core.files import write_atomically


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="full"):
        write_atomically(tmp_path / "file", "new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]
