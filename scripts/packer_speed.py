"""How long the packer takes for 100,000 sequences, and how full its packs are."""

import time

from bench.workloads.lengths.draw import DISTRIBUTIONS, draw_lengths
from rlsweep import pack_lengths

if __name__ == "__main__":
    for name in DISTRIBUTIONS:
        lengths = draw_lengths(name, 100_000, 8, 1024, seed=0).totals.tolist()
        started_s = time.perf_counter()
        packs = pack_lengths(lengths, 4096)
        elapsed_s = time.perf_counter() - started_s
        print(f"{name}: {elapsed_s:.2f} s, {sum(lengths) / (4096 * len(packs)):.1%} full")
