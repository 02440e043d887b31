"""How [CLS] and the patches attend to each other, by block and time (Figure 14), for one generated picture.

python experiments/attention.py --ckpt out/demo/run --label sneaker
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import Sampler

import flow
import sample
from model import Attention, RiT
from support import classes, cli, errors
from support.figures import plot

TIMES = (0.1, 0.4, 0.7, 0.95)


@dataclass
class Config:
    ckpt: str | None = None
    label: str = "0"
    """A class, by name or number."""
    seed: int = 0
    out: Path = Path("out/attention.png")


@torch.no_grad()
def cls_attention(model: RiT, z: Tensor, t: Tensor, y: Tensor) -> Tensor:
    """Head-averaged weights, (depth, 2, B, G, G): [CLS] looking at the patches, then they at it."""
    G = model.shape.grid
    maps = []

    def record(attention: Attention, inputs: tuple[Tensor, Tensor]) -> None:
        q, k, _ = attention.project(*inputs)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=-1).mean(dim=1)[:, -1 - G * G :, -1 - G * G :]
        maps.append(torch.stack([weights[:, 0, 1:], weights[:, 1:, 0]]).unflatten(-1, (G, G)))

    hooks = [
        module.register_forward_pre_hook(record)
        for module in model.modules()
        if isinstance(module, Attention)
    ]
    model(z, t, y)
    for hook in hooks:
        hook.remove()
    return torch.stack(maps).cpu()


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(0, config, "seed")
    sampler = Sampler(config.ckpt)
    model = sampler.model
    spec = sampler.spec
    device = sampler.device
    errors.require(spec.shape.cls, "this model was trained without a [CLS] token")
    label = classes.find(config.label, spec.classes)
    y = flow.condition(
        torch.tensor([label], device=device), lambda: sampler.loaded.examples([0], [label], config.seed)
    )
    noise = sample.initial_noise([0], spec.shape, config.seed).to(device)
    t = torch.tensor(TIMES, device=device)
    x, _ = sample.generate(model, spec, noise, y, sample.Settings(steps=10))
    maps = cls_attention(model, torch.lerp(noise, x, t[:, None, None]), t, y.repeat_interleave(len(t), dim=0))
    picture = sampler.pixels(x)[0]
    blocks = torch.linspace(0, spec.shape.depth - 1, min(spec.shape.depth, 8)).round().long().tolist()
    with plot(config.out, len(blocks), 1 + 2 * len(TIMES), panel=(1.15, 1.2)) as axes:
        for row, (block, strip) in enumerate(zip(blocks, axes.reshape(len(blocks), -1), strict=True)):
            strip[0].imshow(picture.numpy())
            strip[0].set_ylabel(f"block {block + 1}")
            titles = [
                f"{direction}\nt = {time}" for direction in ("CLS → patch", "patch → CLS") for time in TIMES
            ]
            for axis, weights, title in zip(strip[1:], maps[block].flatten(0, 1), titles, strict=True):
                axis.imshow(weights.numpy(), vmin=0, cmap="magma")
                axis.set_title(title if row == 0 else "", fontsize=8)
                axis.set_xlabel(f"max {weights.max():.3f}", fontsize=7, labelpad=1)
            for axis in strip:
                axis.set(xticks=[], yticks=[])
    return {"figure": config.out, "mean_patch_to_cls": maps[:, 1].mean(dim=(1, 2, 3)).tolist()}


if __name__ == "__main__":
    cli.run(main, Config)
