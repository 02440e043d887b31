"""Check a GPU in under ten minutes: its tests, the memory table, the demo, a resume, and the benchmark.

It needs requirements-dev.txt, and downloads DINOv2-S and ResNet-18.

python experiments/check_gpu.py
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import cli, devices
from support.errors import require
from support.files import is_vacant

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Config:
    out: Path = Path("out/check")
    """For each part's log, the demo's pictures and the benchmark's table."""
    model: str = "xl"
    """The benchmark's. XL training needs a card of 24 GB."""


def main(config: Config) -> dict[str, Any]:
    require(devices.best().type == "cuda", "torch finds no CUDA card")
    require(is_vacant(config.out), f"{config.out} exists. Choose another --out")
    config.out.mkdir(parents=True, exist_ok=True)
    seconds = {}

    def part(name: str, *arguments: object) -> None:
        log = config.out / f"{name}.log"
        start = time.perf_counter()
        with open(log, "w") as file:
            done = subprocess.run([sys.executable, *map(str, arguments)], stdout=file, stderr=file)
        require(done.returncode == 0, f"the {name} failed: see {log}")
        seconds[name] = round(time.perf_counter() - start)
        cli.say(f"{name}: passed in {seconds[name]} s")

    with ThreadPoolExecutor(1) as pool:  # nothing here is a measure of speed, so they share the card
        tests = pool.submit(part, "tests", "-m", "pytest", ROOT / "tests/test_gpu.py", "-n0", "-rP")
        part("demo", ROOT / "demo.py", "--out", config.out / "demo")
        part("resume", ROOT / "train.py", "--out", config.out / "demo/run", "--steps", 1600)
        tests.result()
    cases = f"train {config.model}", f"sample {config.model}"
    part("benchmark", ROOT / "experiments/bench.py", "--only", *cases, "--out", config.out)
    print((config.out / "bench.md").read_text())
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "seconds": seconds}


if __name__ == "__main__":
    cli.run(main, Config)
