import platform

import pytest

from bench.core import cpu

X86 = "processor\t: 0\nmodel\t\t: 143\nmodel name\t: Intel(R) Xeon(R) Platinum 8480+\n\n"
ARM = "processor\t: 0\nBogoMIPS\t: 2000.00\nCPU part\t: 0xd4f\n\n"


@pytest.mark.parametrize(
    ("listing", "name"),
    [(2 * X86, "Intel(R) Xeon(R) Platinum 8480+"), (ARM, platform.machine())],
    ids=["x86", "arm"],
)
def test_the_processor_is_named_as_linux_lists_it(tmp_path, monkeypatch, listing, name):
    (tmp_path / "cpuinfo").write_text(listing)
    monkeypatch.setattr(cpu, "CPUINFO", tmp_path / "cpuinfo")
    assert cpu.cpu_model() == name
