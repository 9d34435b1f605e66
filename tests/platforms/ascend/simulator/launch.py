"""Runs inside the simulator's environment: loads the vendor's wheels, then stands in for `python`.

Its first argument names the packages to hide, if any.
"""

import runpy
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path


def main() -> None:
    del sys.path[0]  # This folder's modules must not shadow the script's imports.
    sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
    with redirect_stdout(sys.stderr):  # torch_npu prints warnings, and stdout belongs to the script.
        import_module("simulator.vendor").load()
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
