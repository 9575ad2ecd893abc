"""Starts one side: makes its own code the code that Python finds, and then serves.

This runs as a script in the side's Python, before any rlsweep has been chosen.
"""

import sys
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path


def main() -> None:
    control = Connection(int(sys.argv[1]))
    order = control.recv()
    root, checkout = Path(order["root"]), Path(order["checkout"])

    def moved(entry: str) -> str:
        """An editable install points into the checkout, whatever the side."""
        path = Path(entry).resolve()
        is_library = "site-packages" in path.parts or path.is_relative_to(Path(sys.base_prefix))
        is_project = path.is_relative_to(checkout) and not is_library
        return str(root / path.relative_to(checkout)) if is_project else entry

    sys.path[:] = map(moved, sys.path)
    for folder in dict.fromkeys([root, Path.cwd()]):
        is_harness = (folder / "bench/run/cli.py").exists()
        hides_harness = (folder / "bench.py").exists() or (folder / "bench/__init__.py").exists()
        if is_harness or not hides_harness:
            sys.path.insert(0, str(folder))  # before an installed copy of the same project
    sys.path.append(order["harness"])  # for an environment that has no rlsweep of its own
    try:
        if not find_spec("bench.ab"):
            raise ImportError("its rlsweep is too old for ab; launch both sides, and use compare")
        from bench.ab.server import serve
    except ImportError as error:
        advice = f"; install rlsweep's requirements for {sys.executable}" * bool(error.name)
        control.send(f"{error}{advice}")
    else:
        serve(control, order)


if __name__ == "__main__":
    main()
