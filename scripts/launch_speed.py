"""What the harness costs, beside stock Hydra multirun and a fresh process for each point."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import mean

import psutil

ROOT = Path(__file__).resolve().parents[1]
RLSWEEP = [sys.executable, str(ROOT / "launch.py")]
STOCK = [sys.executable, str(ROOT / "scripts/stock_hydra.py")]
SMALL = ["model=tiny", "measure.samples=3", "measure.warmup=1", "measure.energy_s=0"]
IMPORTS = "import bench.run.cli, bench.run.launch, bench.backends.torch.cuda, scipy.special"

Line = tuple[float, str, psutil.Process]


def lines_of(command: Sequence[str]) -> Generator[Line, None, None]:
    """Each line of output with the seconds since the start. Closing it ends the command."""
    started_s = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process,
    ):
        assert process.stdout
        try:
            handle = psutil.Process(process.pid)
            for line in process.stdout:
                yield time.perf_counter() - started_s, line, handle
        except GeneratorExit:
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")


def whole_s(command: Sequence[str]) -> float:
    started_s = time.perf_counter()
    for _ in lines_of(command):
        pass
    return time.perf_counter() - started_s


def first_point_s(command: Sequence[str]) -> float:
    with closing(lines_of(command)) as lines:
        return next(at_s for at_s, line, _ in lines if line.startswith("["))


def sweep(points: int) -> list[str]:
    return [f"seed=range({points})", "-m"]


def each_point(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """The first point is left out: it pays for the imports and fills the compilers' caches."""
    point = [*SMALL, f"only=[{options.only}]"]

    def gap_s(lines: Sequence[Line]) -> float:
        starts = [at_s for at_s, line, _ in lines if line.startswith("[")]
        return mean(later - earlier for earlier, later in pairwise(starts[1:]))

    stock = list(lines_of([*STOCK, *point, *sweep(options.points)]))
    work_s = mean([float(line.split()[1]) for _, line, _ in stock if "work_s" in line][1:])
    ours = list(lines_of([*RLSWEEP, *point, *sweep(options.points)]))
    if sum(": ok, " in line for _, line, _ in ours) != options.points * len(
        options.only.split(",")
    ):
        sys.exit(f"not all of {options.only} can run here; choose others with --only")
    fresh_s = mean(whole_s([*STOCK, *point]) for _ in range(2))
    yield "a point's check and timing, in a warm process", f"{work_s:.2f} s"
    for name, point_s in (
        ("rlsweep", gap_s(ours)),
        ("stock Hydra multirun", gap_s(stock)),
        ("a fresh process", fresh_s),
    ):
        yield f"added to each point by {name}", f"{point_s - work_s:.2f} s"


def start(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    imports_s = min(whole_s([sys.executable, "-c", IMPORTS]) for _ in range(2))
    yield "the imports", f"{imports_s:.1f} s"
    total_s = first_point_s([*RLSWEEP, *SMALL, *sweep(1000)])
    yield "the first of 1,000 points, after those, by rlsweep", f"{total_s - imports_s:.1f} s"


def stock_start(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    total_s = first_point_s([*STOCK, *SMALL, *sweep(1000)])
    yield "the first of 1,000 points, by stock Hydra, with no framework", f"{total_s:.1f} s"


def planning(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    one, thousand, many = (
        whole_s([*RLSWEEP, "dry_run=true", *sweep(points)]) for points in (1, 1000, 10_000)
    )
    yield "planning 1, 1,000 and 10,000 points", f"{one:.1f}, {thousand:.1f} and {many:.1f} s"
    yield "10,000 over 1,000, whole commands", f"{many / thousand:.1f}"
    yield "10,000 over 1,000, less the time for 1", f"{(many - one) / (thousand - one):.1f}"


def memory(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    point = [*SMALL, "only=eager", *sweep(options.memory_points)]
    for name, program in (("rlsweep", RLSWEEP), ("stock Hydra", STOCK)):
        sizes = [
            process.memory_info().rss / 2**20
            for _, line, process in lines_of([*program, *point])
            if line.startswith("[")
        ]
        tenth = len(sizes) // 10
        yield (
            f"{name}'s memory at points {tenth + 1} and {len(sizes)}",
            f"{sizes[tenth]:.1f} and {sizes[-1]:.1f} MiB",
        )


PARTS = {part.__name__: part for part in (each_point, start, stock_start, planning, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="trl_chunked,liger_triton", help="for each_point")
    parser.add_argument("--points", type=int, default=20, help="for each_point")
    parser.add_argument("--memory-points", type=int, default=500)
    options = parser.parse_args()
    for name in options.parts:
        for what, figure in PARTS[name](options):
            print(f"{what:64} {figure}", flush=True)


if __name__ == "__main__":
    main()
