"""The time and memory of `bench.aggregate`, on copies of one result made into distinct points."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.run.output.store import result_text

COUNTS = (2500, 5000, 10_000)
FORMATS = ("table", "markdown", "csv", "json", "parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="a result.json")
    record = json.loads(parser.parse_args().result.read_bytes())
    samples = [len(outcome["samples_ms"]) for outcome in record["implementations"].values()]
    print(f"{len(samples)} rows and {sum(samples)} samples in each")
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(max(COUNTS)):
            record["id"], record["point"]["seed"] = str(seed), seed
            (place := Path(folder, str(seed))).mkdir()
            (place / "result.json").write_text(result_text(record))
            if (count := seed + 1) in COUNTS:
                for name in FORMATS if count == max(COUNTS) else ["json"]:
                    print(f"{count:6} results as {name:8} {measure(folder, name)}", flush=True)


def measure(folder: str, name: str) -> str:
    started_s = time.perf_counter()
    command = [sys.executable, "-m", "bench.aggregate", folder, "--format", name]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return f"{time.perf_counter() - started_s:5.1f} s {usage.ru_maxrss / 1024:5.0f} MiB"


if __name__ == "__main__":
    main()
