"""Runs inside the simulator's environment: loads the vendor's wheels, then stands in for `python`."""

import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

from simulator import vendor


def main() -> None:
    del sys.path[0]  # This folder's modules must not shadow the script's imports.
    with redirect_stdout(sys.stderr):  # torch_npu prints warnings, and stdout belongs to the script.
        vendor.load()
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
