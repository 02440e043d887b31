"""The whole pipeline on a CPU: encode, fit a decoder, train, sample.

python demo.py                    # 5,000 bundled Fashion-MNIST images
python demo.py --images photos    # one subfolder for each class
"""

import math
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import decode
import encode
import sample
import train
from support import checkpoint, cli, decoders
from support.batches import spread
from support.errors import require, require_at_least
from support.files import read_metadata
from support.images import Images

IMAGES = Path(__file__).parent / "assets/fashion-train.npz"
# The shift is RiT-XL's. The formula's 1.2 would spend few steps on the noisy times where the class matters.
NANO = "--model nano --decay --shift 4.9"
RECIPE = shlex.split(f"{NANO} --batch 32 --lr 3e-3")
# [CLS] counts about as much as one of the 36 patches. At the paper's 0.2 it would count as seven.
PHOTO_RECIPE = shlex.split(f"{NANO} --batch 64 --lr 4e-3 --optimizer muon --cls-weight 0.04")
SMALL = 64  # images no larger than this get the bundled ones' recipe
MANY_PHOTOS = 2500  # fewer get shorter fits, or they would be learnt by heart


@dataclass
class Config:
    out: Path = Path("out/demo")
    images: Path = IMAGES
    """A folder, or any source in docs/images.md. The recipe follows the images' size and number."""
    steps: int | None = None
    """For the decoder, and for the model. Default: what suits the images."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""


@dataclass
class Plan:
    encoding: list[str]
    training: list[str]
    decoder_steps: int
    model_steps: int


def plan_for(images: Images) -> Plan:
    sizes = filter(None, map(images.native_size, spread(len(images), 16)))
    if all(min(size) <= SMALL for size in sizes):  # such as digits, which must not be mirrored
        training = [*RECIPE, "--guidance", "4"]
        return Plan(["--size", str(SMALL), "--no-flip"], training, decoder_steps=600, model_steps=1500)
    share = min(math.sqrt(len(images) / MANY_PHOTOS), 1)
    return Plan(["--size", "96"], PHOTO_RECIPE, round(2800 * share), round(2200 * share))


def require_no_trial(cache: Path, run: Path, plan: Plan) -> None:
    """The demo keeps what it finds, so a quick trial with --steps must not pass for the real thing."""
    advice = "Choose another --out"
    for decoder in filter(None, map(decoders.first_in, (cache, run))):
        steps = read_metadata(decoder).get("steps") or plan.decoder_steps
        cause = f"{decoder} has {steps} steps, not {plan.decoder_steps}"
        require(steps >= plan.decoder_steps, f"{cause}. {advice}")
    if (run / "run.json").exists():
        steps = checkpoint.read_run(run)[1].get("steps", 0)
        require(steps >= plan.model_steps, f"{run} has {steps} steps, not {plan.model_steps}. {advice}")


def stage(script: ModuleType, *flags: object) -> dict[str, Any]:
    """Print a command, then do exactly what it does."""
    arguments = [str(flag) for flag in flags]
    cli.say(f"\n$ {cli.command(script.__name__)} {shlex.join(arguments)}")
    return script.main(cli.parse(script.Config, args=arguments))


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps")
    cache = config.out / "cache"
    run = config.out / "run"
    plan = plan_for(Images(config.images, quiet=True))
    if config.steps:
        plan = replace(plan, decoder_steps=config.steps, model_steps=config.steps)
    require_no_trial(cache, run, plan)
    precision = [] if config.bf16 else ["--no-bf16"]
    images = os.path.relpath(IMAGES) if config.images == IMAGES else config.images
    stage(encode, "--images", images, "--out", cache, *plan.encoding)
    if not decoders.first_in(cache):
        stage(decode, "--cache", cache, "--steps", plan.decoder_steps, *precision)
    training = *plan.training, "--steps", plan.model_steps
    trained = stage(train, "--cache", cache, "--out", run, *training, *precision)
    out = next(path for n in range(1, 10**6) if not (path := config.out / f"samples-{n}").exists())
    stage(sample, "--ckpt", run, "--out", out, *precision)
    cli.say(f"\nOpen {out / 'grid.png'}")
    return {"run": run, "loss": trained.get("loss"), "grid": out / "grid.png"}


if __name__ == "__main__":
    cli.run(main, Config)
