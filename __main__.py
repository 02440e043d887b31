"""The installed command: `nanorit sample --steps 10` is `python sample.py --steps 10`."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("demo", "encode", "decode", "train", "sample", "fid", "geometry")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: nanorit {{{','.join(SCRIPTS)}}} [--help | flags]", file=sys.stderr)
        sys.exit(0 if sys.argv[1:] in (["--help"], ["-h"]) else 2)
    folder = Path(__file__).parent
    sys.path.insert(0, str(folder))  # the scripts import each other by their plain names
    runpy.run_path(str(folder / f"{sys.argv.pop(1)}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
