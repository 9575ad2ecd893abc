"""Run first by each Python that the tests start: collecting less often saves a fifth of imports."""

import gc

gc.set_threshold(100_000)
