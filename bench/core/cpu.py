"""Names this machine's processor, with no framework."""

import platform
import re
from pathlib import Path

CPUINFO = Path("/proc/cpuinfo")


def cpu_model() -> str:
    """Returns the model that Linux reports, or the architecture where it has none, as on Arm."""
    found = CPUINFO.exists() and re.search(r"model name\s*: (.*)", CPUINFO.read_text())
    return found[1] if found else platform.machine()
