"""The clock of the launcher's time limits, which stands still while the launch is suspended.

No signal tells of every suspension: `docker pause` sends none. So whatever waits reads the clock at
every tick, and a longer gap between two readings is taken for one.
"""

import threading
import time

TICK_S = 0.25


class _Clock:
    def __init__(self) -> None:
        self._lock, self._read_s, self._total_s = threading.Lock(), time.monotonic(), 0.0

    def read_s(self) -> float:
        with self._lock:
            earlier_s, self._read_s = self._read_s, time.monotonic()
            self._total_s += min(self._read_s - earlier_s, 2 * TICK_S)
            return self._total_s


awake_s = _Clock().read_s
