"""The benchmark's commands: each as a user types it, start-up included, on a small and a large input."""

import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).resolve().parents[1]
LARGE = 10  # times the small input
IN_BF16 = "decode", "train", "sample", "python"  # mostly, where the device has it
PYTHON = """
import sys, nanorit
rit = nanorit.load(sys.argv[1])
rit.decode(rit.encode(rit.sample(num=int(sys.argv[2]), steps=10)))
"""


def lines(scale: int, size: int) -> dict[str, tuple[str, int]]:
    """Each command, and the images that pass through it. Later ones read what earlier ones wrote."""
    photos, steps, num = 48 * scale, 10 * scale, 16 * scale
    return {
        "encode": (f"encode.py --images photos --size {size}", photos),
        "decode": (f"decode.py --steps {steps}", 8 * steps),
        "train": (f"train.py --model nano --batch 32 --steps {2 * steps} --no-compile", 64 * steps),
        "sample": (f"sample.py --steps 10 --num {num} --out samples", num),
        "fid": ("fid.py samples photos --features dinov2-s", num + photos),
        "geometry": (f"geometry.py --images photos --size {size} --components 16 --pairs 0", photos),
        "python": (f"python.py out/run {num}", num),
    }


def prepare(folder: Path, scale: int) -> None:
    """JPEGs of 500 x 375 with shapes and grain, in two classes."""
    rng = np.random.default_rng(0)
    for index in range(48 * scale):
        shapes = Image.fromarray(rng.integers(0, 224, (6, 8, 3), np.uint8)).resize((500, 375))
        grainy = np.array(shapes) + rng.integers(0, 32, (375, 500, 1), np.uint8)
        path = folder / "photos" / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy).save(path)
    (folder / "python.py").write_text(PYTHON)


def arguments(line: str) -> list[str]:
    script, *flags = line.split()
    return [script if script == "python.py" else str(ROOT / script), *flags]


def seconds(line: str, folder: Path) -> float:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    start = time.perf_counter()
    command = [sys.executable, *arguments(line)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stderr}")
    return time.perf_counter() - start


def operations(line: str, folder: Path) -> float:
    """Of torch's matrix products and convolutions. The counter cannot see into a CPU's fused attention."""
    quiet = StringIO()
    with (
        chdir(folder),
        patch.object(sys, "argv", arguments(line)),
        redirect_stdout(quiet),
        redirect_stderr(quiet),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")
    return counter.get_total_flops()


def measure(folder: Path, size: int, rate: Callable[[bool], float]) -> Iterator[dict[str, str]]:
    """The speed is that of the added images, so it leaves start-up out. `rate` is the hardware's."""
    small, large = lines(1, size), lines(LARGE, size)
    for name, scale in {"small": 1, "large": LARGE, "once": 1, "twice": 2}.items():
        prepare(folder / name, scale)
    for name, (line, images) in small.items():
        added = operations(lines(2, size)[name][0], folder / "twice") - operations(line, folder / "once")
        short = seconds(line, folder / "small")
        long = seconds(large[name][0], folder / "large")
        yield {
            "case": f"{name}, {images} and {large[name][1]} images",
            "seconds": f"{short:.1f} and {long:.1f}",
            "images/s": f"{(large[name][1] - images) / (long - short):.3g}",
            "of matmul rate": f"{(LARGE - 1) * added / (long - short) / rate(name in IN_BF16):.0%}",
        }
