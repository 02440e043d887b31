"""What the studies share: drawing a set of samples, judging it, and writing a table."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

import checkpoint
import flow
import released
import runtime
import sample
from checkpoint import Spec
from encode import Encoder, pretrained
from images import Images, spread
from metrics import Moments, frechet
from model import SIZES, RiT, Shape

FASHION_TEST = Path(__file__).resolve().parents[1] / "assets/fashion-test.npz"
CONVERGED = sample.Config(solver="midpoint", steps=64, schedule="cosine")
LINEAR: dict[str, float] = {"project": 0, "correction": 0, "damping": 1, "rollback": 0}  # GeoRK2 without geometry
REUSE = LINEAR | {"damping": 0}


def clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Sampler:
    """A checkpoint with its decoder, drawing the classes in turn."""

    def __init__(self, ckpt: str | None, batch: int = 50, decoder: Path | None = None) -> None:
        self.device, self.batch = runtime.setup(), batch
        loaded = checkpoint.load(ckpt or checkpoint.newest())
        self.model, self.spec, self.stats = loaded.model.to(self.device), loaded.spec, loaded.stats.to(self.device)
        self.decoder = released.read_decoder(decoder or loaded.decoder, self.spec.encoder, self.spec.size)
        self.decoder.to(self.device)

    def draw(self, config: sample.Config, num: int, seed: int = 0) -> tuple[Tensor, int, float]:
        """Latents, passes for each, and seconds for each. In float32, so that errors are the solver's."""
        start, parts, passes = clock(), [], 0
        for indices in torch.arange(num).split(self.batch):
            z = sample.initial_noise(indices.tolist(), self.spec.shape, seed, config.coupled).to(self.device)
            y = (indices % len(self.spec.classes)).to(self.device)
            x, passes = sample.generate(self.model, self.spec, z, y, replace(config, bf16=False))
            parts.append(x.cpu())
        return torch.cat(parts), passes, (clock() - start) / num

    def pixels(self, x: Tensor) -> Tensor:
        return torch.cat(
            [self.decoder.pixels(self.stats.restore(part.to(self.device))) for part in x.split(self.batch)]
        )


def relative_error(x: Tensor, converged: Tensor) -> float:
    return ((x - converged).flatten(1).norm(dim=1) / converged.flatten(1).norm(dim=1)).mean().item()


class Judge:
    """A Frechet distance to real images in a space that RiT was not trained in: ResNet-18 at the pictures' size."""

    def __init__(self, reference: Path, size: int, through: Sampler | None = None) -> None:
        """With `through`, the real images are encoded and decoded first, so that the decoder's blur cancels."""
        self.device, images = runtime.setup(), Images(reference)
        self.net = pretrained("resnet18.a1_in1k", "47 MB", None).to(self.device)
        pixels = images.read(spread(len(images), 10_000), size)[1]
        if through:
            encoder = Encoder(through.spec.encoder, size).to(self.device)
            pixels = torch.cat([through.decoder.pixels(encoder(part)) for part in pixels.split(through.batch)])
        self.real = self.moments(pixels)

    def moments(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        sums = Moments(self.net.num_features)
        mean, std = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])
        for part in pixels.split(100):
            sums.add(self.net(((part / 255 - mean) / std).permute(0, 3, 1, 2).to(self.device)))
        return sums.result()

    def __call__(self, pixels: Tensor) -> float:
        return frechet(*self.moments(pixels), *self.real)


def mean_std(values: Sequence[float], digits: int = 3) -> str:
    spread = f" ± {torch.tensor(values).std():.{digits}f}" if len(values) > 1 else ""
    return f"{sum(values) / len(values):.{digits}f}{spread}"


def report(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Print a Markdown table, and save it."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [keys, ["---"] * len(keys), *([str(row.get(key, "")) for key in keys] for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(text, flush=True)


def synthetic(size: str, grid: int) -> tuple[RiT, Spec]:
    """An ImageNet model with random weights, for timing. None is zero, as a fresh model's gates would be."""
    runtime.require(size in SIZES, f"unknown model '{size}'. Choose from {', '.join(SIZES)}")
    shape = Shape(384, grid, 1000, **SIZES[size])
    with torch.device("meta"):
        layout = RiT(shape).state_dict()
    weights = {key: torch.empty(value.shape).uniform_(-0.02, 0.02).add_("norm" in key) for key, value in layout.items()}
    return RiT.from_weights(shape, weights), Spec(shape, [], "dinov2-s", 16 * grid, flow.shift_for(256, 384))
