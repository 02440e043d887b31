"""What the studies share: drawing a set of samples, judging it, and writing a table."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flow
import sample
from fid import Moments, extractor, frechet
from model import SIZES, RiT, Shape
from support import checkpoint, decoders, devices, errors, files
from support.batches import spread
from support.cache import Cache
from support.cache_writer import CacheWriter
from support.checkpoint import Spec
from support.images import Images

FASHION_TEST = Path(__file__).resolve().parents[1] / "assets/fashion-test.npz"
RESNET = "resnet18.a1_in1k"  # no loss uses it
CONVERGED = sample.Settings(solver="midpoint", steps=64, schedule="cosine")
# GeoRK2 as a straight line through the last two passes, and nothing else.
LINEAR: dict[str, float] = {"damping": 1}


def clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class Sampler:
    """A checkpoint with its decoder, drawing the classes in turn."""

    def __init__(self, ckpt: str | None, batch: int = 50) -> None:
        self.device = devices.setup()
        self.batch = batch
        self.loaded = checkpoint.load(ckpt or checkpoint.newest()).to(self.device)
        self.model = self.loaded.model
        self.spec = self.loaded.spec
        self.decoder = decoders.read(self.loaded.decoder, self.spec.encoder, self.spec.size)
        self.decoder.to(self.device)

    def draw(self, config: sample.Settings, num: int, seed: int = 0) -> tuple[Tensor, int, float]:
        """Latents, passes for each, and seconds for each. In float32, so that errors are the solver's."""
        start = clock()
        parts = []
        passes = 0
        labels = [index % len(self.spec.classes) for index in range(num)]
        settings = replace(config, seed=seed, bf16=False)
        for indices in torch.arange(num).split(self.batch):
            x, passes = sample.draw(self.loaded, indices.tolist(), labels, settings)
            parts.append(x.cpu())
        return torch.cat(parts), passes, (clock() - start) / num

    def pixels(self, x: Tensor) -> Tensor:
        raw = self.loaded.stats.restore(x.to(self.device))
        return torch.cat([self.decoder.pixels(part) for part in raw.split(self.batch)])


def read_reference(path: Path, size: int) -> Tensor:
    images = Images(path, need_labels=False)
    pixels = images.read(spread(len(images), 10_000), size)[1]
    errors.require(len(pixels) > 1, f"a distance needs at least 2 readable images, and {path} has fewer")
    return pixels


class Judge:
    """A Frechet distance to real images, in one of fid.py's networks."""

    def __init__(self, real: Tensor, features: str = RESNET) -> None:
        self.size = real.shape[1]
        self.extract = extractor(features, self.size, None, devices.setup())
        self.pixels = real
        self.features = features
        self.id = files.fingerprint([*real, self.extract(real[:1])["pool"]])  # an edit may change the network

    @cached_property
    def real(self) -> tuple[Tensor, Tensor]:
        return self.moments(self.pixels)

    def moments(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.cat([self.extract(part)["pool"] for part in pixels.split(50)])
        sums = Moments(features.shape[1])
        sums.add(features)
        return sums.result()

    def __call__(self, pixels: Tensor) -> float:
        return frechet(*self.moments(pixels), *self.real)


@dataclass
class StudyConfig:
    ckpt: str | None = None
    reference: Path = FASHION_TEST
    """Real images of the kind that the checkpoint draws."""
    features: str = RESNET
    """The network in which they are compared, as in fid.py."""
    num: int = 100
    """Trajectories."""
    seed: int = 0


class Study:
    """Trajectories whose converged ends are known, to measure solvers against."""

    def __init__(self, config: StudyConfig, guidance: float | None) -> None:
        errors.require_at_least(2, config, "num")
        errors.require_at_least(0, config, "seed")
        self.config = config
        self.guidance = guidance
        self.sampler = Sampler(config.ckpt)
        self.judge = Judge(read_reference(config.reference, self.sampler.spec.size), config.features)
        self.converged = self.draw(CONVERGED)[0]

    def draw(self, settings: sample.Settings) -> tuple[Tensor, int, float]:
        return self.sampler.draw(replace(settings, guidance=self.guidance), self.config.num, self.config.seed)

    def errors(self, x: Tensor) -> Tensor:
        """Each trajectory's relative distance from its converged end."""
        return (x - self.converged).flatten(1).norm(dim=1) / self.converged.flatten(1).norm(dim=1)

    def distance(self, x: Tensor) -> float:
        return self.judge(self.sampler.pixels(x))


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


def synthetic(size: str, grid: int, device: torch.device) -> tuple[RiT, Spec]:
    """An ImageNet model with random weights, for timing. None is zero, as a fresh model's gates would be."""
    errors.require(size in SIZES, f"unknown model '{size}'. Choose from {', '.join(SIZES)}")
    shape = Shape(384, grid, 1000, **SIZES[size])
    layout = checkpoint.blank(shape).state_dict()
    weights = {
        key: torch.empty(value.shape, device=device).uniform_(-0.02, 0.02).add_("norm" in key)
        for key, value in layout.items()
    }
    model = checkpoint.build(shape, weights, "random weights")[0].to(device)
    return model, Spec(shape, [], "dinov2-s", 16 * grid, flow.shift_for(256, 384))


def noise_cache(folder: Path, count: int, grid: int) -> Cache:
    """Random features in DINOv2-S's shape, for timing."""
    shape = [2, 1 + grid**2, 384]
    writer = CacheWriter(folder, {"encoder": "dinov2-s", "size": 16 * grid, "shape": shape}, count)
    features = torch.randn(len(writer.shards[0]), *shape)
    for shard, rows in enumerate(writer.shards):
        names = torch.tensor(rows)[:, None]  # in place of pixels, which are only hashed
        writer.write(shard, [(names, torch.zeros(len(rows)).long(), features[: len(rows)])], [])
    writer.finish(["noise"])
    return Cache(folder)
