"""Do the demo's samples show the class that was asked for? Ask a linear classifier fitted on real pixels.

python experiments/agreement.py --ckpt out/demo/run
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import FASHION_TEST, Sampler

import demo
import sample
from support import cli, errors
from support.images import Images


@dataclass
class Config:
    ckpt: str | None = None
    num: int = 500


def flat(pixels: Tensor) -> Tensor:
    """Grey, at the data set's own 28 pixels."""
    grey = pixels.float().mean(dim=-1)[:, None] / 255
    return F.interpolate(grey, 28, mode="bilinear", antialias=True).flatten(1)


def real(path: Path) -> tuple[Tensor, Tensor]:
    images = Images(path)
    return flat(images.read(range(len(images)), 28)[1]), torch.from_numpy(images.labels)


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(1, config, "num")
    sampler = Sampler(config.ckpt)
    (x, y) = real(demo.IMAGES)
    errors.require(
        sampler.spec.classes == Images(demo.IMAGES).classes, "this is not a run on the demo's classes"
    )
    torch.manual_seed(0)
    classifier = torch.nn.Linear(28 * 28, 10)
    optimizer = torch.optim.LBFGS(classifier.parameters(), max_iter=100)

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(classifier(x), y) + 1e-3 * classifier.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    sets = {"held_out_real": real(FASHION_TEST)}
    for name, guidance in (("unguided", 1), ("guided", None)):
        pixels = sampler.pixels(sampler.draw(sample.Settings(guidance=guidance), config.num)[0])
        sets[name] = flat(pixels), torch.arange(config.num) % 10
    return {name: (classifier(x).argmax(dim=1) == y).float().mean().item() for name, (x, y) in sets.items()}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
