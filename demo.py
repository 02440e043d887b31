"""The whole pipeline in a few minutes on a CPU: encode 5,000 Fashion-MNIST images, fit a decoder, train, sample.

python demo.py
"""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

import decode
import encode
import runtime
import sample
import train

IMAGES = Path(__file__).parent / "assets/fashion-train.npz"
# The shift is RiT-XL's. The formula's 1.2 for this grid spends few steps on the noisy times where the class matters.
RECIPE = shlex.split("--model nano --batch 32 --lr 3e-3 --decay --shift 4.9")


@dataclass
class Config:
    out: Path = Path("out/demo")
    images: Path = IMAGES
    """Another folder or .npz to try the same recipe on."""
    steps: int = 1500
    """For the decoder, and for the model."""


def stage(script: ModuleType, *flags: object) -> dict[str, Any]:
    """Print a command, then do exactly what it does."""
    arguments = [str(flag) for flag in flags]
    runtime.say(f"\n$ python {script.__name__}.py {shlex.join(arguments)}")
    return script.main(tyro.cli(script.Config, args=arguments))


def main(config: Config) -> dict[str, Any]:
    runtime.require_at_least(1, config, "steps")
    cache, run = config.out / "cache", config.out / "run"
    stage(encode, "--images", os.path.relpath(config.images), "--out", cache, "--size", 64, "--no-flip")
    if not (cache / decode.FILE).exists():
        stage(decode, "--cache", cache, "--steps", config.steps)
    trained = stage(train, "--cache", cache, "--out", run, *RECIPE, "--steps", config.steps)
    out = next(path for n in range(1, 10**6) if not (path := config.out / f"samples-{n}").exists())
    stage(sample, "--ckpt", run, "--out", out)
    runtime.say(f"\nOpen {out / 'grid.png'}")
    return {"run": run, "loss": trained["loss"], "grid": out / "grid.png"}


if __name__ == "__main__":
    runtime.run(main, Config)
