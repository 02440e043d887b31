"""What `import nanorit` gives (docs/sampling.md), and the installed command, as in `nanorit demo`."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.backends import cudnn

import decode
import demo
import encode
import fid
import geometry
import sample
import train
from encode import ENCODERS, Encoder
from model import RiT
from sample import Settings, Start
from support import checkpoint, cli, decoders, devices
from support.checkpoint import Checkpoint
from support.classes import choose_labels
from support.decoders import Decoder
from support.errors import UserError, require
from support.files import is_vacant, locked
from support.pixels import load_one, masked_patches

__all__ = ["Encoder", "Pipeline", "UserError", "grid", "load"]
Picture = Image.Image | Path | str
Array = Tensor | np.ndarray
Classes = Iterable[str | int] | str | int
SCRIPTS = (demo, encode, decode, train, sample, fid, geometry)


def load(
    name: str | Path,
    weights: str = "ema",
    decoder: str | Path | None = None,
    stats: str | Path | None = None,
    device: str | torch.device | None = None,
) -> "Pipeline":
    """A run, an official .pth, or "rit-xl". `weights`, `decoder` and `stats` are as in sample.py."""
    path = Path(decoder).expanduser().absolute() if decoder else None
    require(not path or path.exists(), f"{decoder} does not exist (expected a decoder)")
    loaded = checkpoint.load(os.path.expanduser(name), weights, Path(stats).expanduser() if stats else None)
    loaded.decoder = path or (loaded.decoder.absolute() if loaded.decoder else None)
    return Pipeline(loaded.to(torch.device(device or devices.best())))


def plain(value: Any) -> Any:
    """Python's own numbers and lists, in place of NumPy's and torch's."""
    return value.tolist() if hasattr(value, "tolist") else value


def settings_for(classes: Classes, options: dict[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    values = {name: plain(value) for name, value in options.items()}
    for name, value in values.items():
        require(name in known, f"unknown setting '{name}'. Choose from {', '.join(known)}")
        if name.endswith("interval") and value is not None:
            require(np.shape(value) == (2,), f"{name} must be two times, not {value}")
        if name in ("num", "steps", "seed", "batch"):
            require(isinstance(value, int), f"{name} must be a whole number, not {value}")
    names = [classes] if isinstance(plain(classes), str | int) else plain(classes)
    settings = Settings(tuple(str(plain(name)) for name in names), **values)
    settings.check()
    return settings


class Pipeline:
    """A trained RiT between its encoder and its decoder, which are loaded when first needed."""

    def __init__(self, loaded: Checkpoint) -> None:
        self.loaded = loaded
        self.spec = loaded.spec
        self.classes = tuple(loaded.spec.classes)
        self.shape = tuple(loaded.stats.mean.shape)  # of one picture's features: (1+N, C)

    @property
    def model(self) -> RiT:
        """The network: `model(z, t, y)` is its estimate of the clean features."""
        return self.loaded.model

    @cached_property
    def encoder(self) -> Encoder:
        advice = "Set rit.encoder = nanorit.Encoder(NAME, SIZE, Path(WEIGHTS))"
        require(self.spec.encoder in ENCODERS, f"this run models {self.spec.encoder}. {advice}")
        return Encoder(self.spec.encoder, self.spec.size).to(self.loaded.device)

    @cached_property
    def decoder(self) -> Decoder:
        decoder = decoders.read(self.loaded.decoder, self.spec.encoder, self.spec.size)
        return decoder.to(self.loaded.device)

    def sample(self, classes: Classes = (), noise: Array | None = None, **settings: Any) -> list[Image.Image]:
        """The pictures that sample.py draws. Its flags are keywords: `num=8, steps=10, seed=0`."""
        return self._pictures(*self._from_noise(classes, noise, settings))

    def features(self, classes: Classes = (), noise: Array | None = None, **settings: Any) -> Tensor:
        """What `sample` would decode: standardised features, (num, 1+N, C) on the CPU."""
        return torch.cat([x.cpu() for x in self._draw(*self._from_noise(classes, noise, settings))])

    def vary(
        self,
        picture: Picture,
        classes: Classes = (),
        t: float | None = None,
        mask: Array | Image.Image | None = None,
        **settings: Any,
    ) -> list[Image.Image]:
        """Noise a picture back to time t, and solve from there. The larger t, the more of it stays.

        With a mask, only the patches where it is true are redrawn. By default t is then 0, and else 0.2.
        """
        if t is None:
            t = 0.2 if mask is None else 0.0
        require(0 <= t < 1, f"t must be at least 0 and below 1, not {t}")
        start = Start(x=self.encode([picture]), t=t)
        if mask is not None:
            patches = masked_patches(mask, picture, self.spec.shape.grid)
            start.kept = F.pad(~patches, (1, 0))[:, None]  # [CLS] sums up the new picture, so it is redrawn
        return self._pictures(settings_for(classes, settings), start)

    @cudnn.flags(enabled=True, allow_tf32=False)  # as in the scripts
    def encode(self, pictures: Iterable[Picture] | Picture, batch: int = 16) -> Tensor:
        """Pictures of any size, cropped as in training, to standardised features: (B, 1+N, C) on the CPU."""
        if isinstance(pictures, Picture):
            pictures = [pictures]
        crops = [load_one(picture, self.spec.size) for picture in pictures]
        require(crops, "there are no pictures to encode")
        parts = torch.stack(crops).split(batch)
        return torch.cat([self.loaded.stats.standardize(self.encoder(part)).cpu() for part in parts])

    @cudnn.flags(enabled=True, allow_tf32=False)
    def decode(self, x: Array, batch: int = 16) -> list[Image.Image]:
        """Standardised features, (B, 1+N, C), to pictures."""
        stats = self.loaded.stats
        parts = self._states(x, "features").split(batch)
        pixels = [self.decoder.pixels(stats.restore(part.to(stats.mean))) for part in parts]
        return [Image.fromarray(one) for one in torch.cat(pixels).numpy()]

    def save(self, folder: str | Path) -> None:
        """A run with only what sampling and fine-tuning need: one set of weights, and no optimiser."""
        decoder = self.decoder if self.loaded.decoder else None  # the released one is not copied
        folder = Path(folder).expanduser()
        with locked(folder):
            require(is_vacant(folder), f"{folder} exists. Choose a new or empty folder")
            checkpoint.export(folder, self.loaded, decoder)

    def _states(self, values: Array, name: str) -> Tensor:
        x = torch.as_tensor(np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values)
        needed = "{} must have shape (B, {}, {})".format(name, *self.shape)
        require(x.shape[1:] == self.shape and len(x), f"{needed}, not {tuple(x.shape)}")
        require(x.isfinite().all(), f"{name} must be finite")
        return x

    def _from_noise(
        self, classes: Classes, noise: Array | None, options: dict[str, Any]
    ) -> tuple[Settings, Start]:
        if noise is not None:
            noise = self._states(noise, "noise")
            require(options.setdefault("num", len(noise)) == len(noise), "with noise, num is its length")
        return settings_for(classes, options), Start(noise)

    def _draw(self, settings: Settings, start: Start) -> Iterator[Tensor]:
        labels = choose_labels(settings.classes, settings.num, self.spec.classes)
        for indices in torch.arange(len(labels)).split(settings.batch):
            yield sample.draw(self.loaded, indices.tolist(), labels, settings, start)[0]

    def _pictures(self, settings: Settings, start: Start) -> list[Image.Image]:
        return [picture for x in self._draw(settings, start) for picture in self.decode(x, settings.batch)]


def grid(pictures: Iterable[Image.Image] | Image.Image, columns: int = 8) -> Image.Image:
    """One image, which a notebook shows."""
    pictures = [pictures] if isinstance(pictures, Image.Image) else list(pictures)
    require(
        pictures and all(isinstance(one, Image.Image) for one in pictures), "grid takes a list of PIL images"
    )
    require(columns >= 1, f"columns must be at least 1, not {columns}")
    columns = min(columns, len(pictures))
    width = max(picture.width for picture in pictures)
    height = max(picture.height for picture in pictures)
    sheet = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(picture, (column * width, row * height), picture.convert("RGBA"))
    return sheet


def main() -> None:
    scripts = {script.__name__.removeprefix("nanorit."): script for script in SCRIPTS}
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in scripts:
        print(f"usage: nanorit {{{','.join(scripts)}}} [--help | flags]", file=sys.stderr)
        sys.exit(0 if name in ("--help", "-h") else 2)
    sys.argv[:2] = [f"nanorit {name}"]
    cli.run(scripts[name].main, scripts[name].Config)


if __name__ == "__main__":
    main()
