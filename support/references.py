"""The two sides of a score: images, saved moments, or a published reference by name."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import download, released
from support.errors import reading, require
from support.files import atomic
from support.images import Images, spread
from support.pretrained import INCEPTION_SHA256

ADM = "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet/256"
NAMED = {  # url, size, checksum
    "imagenet256": (
        f"{released.GITHUB}/fid_stats/imagenet256_stats.npz",
        "about 34 MB",
        "git:3c94ea961be94d06efa9e5bf4da71eff52deaebb",
    ),
    "imagenet256-adm": (f"{ADM}/VIRTUAL_imagenet256_labeled.npz", "about 1.5 GB", ""),
}
ARRAYS = {"pool": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}  # ADM's names for the moments


@dataclass
class Summary:
    """All that the scores need of a set of images."""

    moments: dict[str, tuple[Tensor, Tensor]]  # mean and covariance of "pool" and "spatial"
    kept: dict[str, Tensor]  # "pool" and "logits" of individual images, up to a limit
    count: int | None

    def save(self, path: Path, network: str, size: int) -> None:
        arrays: dict[str, Any] = {"features": network, "size": size, "count": self.count, **self.kept}
        for key, moments in self.moments.items():
            arrays |= dict(zip(ARRAYS[key], moments, strict=True))
        with atomic(path) as scratch, open(scratch, "wb") as file:
            np.savez(file, **arrays)


class Side:
    """`stored` moments, `images`, or, for ADM's reference batch, both."""

    def __init__(self, name: str, network: str) -> None:
        self.name = name
        path = Path(name)
        if name in NAMED:
            usable = network.startswith("inception") or "adm" in name
            require(usable, f"{name} holds inception moments, not {network}")
            url, size, checksum = NAMED[name]
            path = download.from_url(url, size, "Get the file elsewhere and pass its path", checksum)
        self.stored: dict[str, np.ndarray] = {}
        has_images = True
        if path.is_file():
            with reading(path, "an .npz of images or moments"), np.load(path) as file:
                stored = {key: file[key] for key in file.files if key not in ("images", "arr_0")}
                has_images = len(stored) < len(file.files)
            made_by = str(stored.get("features", "inception"))  # other tools store only Inception's
            if "mu" in stored and (made_by == network or not has_images):
                require(made_by == network, f"{name} holds moments of {made_by} features, not {network}")
                self.stored = stored
        for mu, sigma in ARRAYS.values():
            if mu in self.stored:
                matched = sigma in self.stored and self.stored[sigma].shape == self.stored[mu].shape * 2
                require(matched, f"{name} has {mu} but no {sigma} to match it")
        self.images = Images(path) if has_images or not self.stored else None

    def fixed_size(self) -> int | None:
        """That of the crops which the moments were made from."""
        if "size" in self.stored:
            return int(self.stored["size"])
        return 256 if self.name in NAMED else None

    def square_size(self) -> int | None:
        """The common side of a set of square images, judged by a few of them."""
        if self.images is None:
            return None
        sizes = {size for size in map(self.images.native_size, spread(len(self.images), 16)) if size}
        width, height = sizes.pop() if len(sizes) == 1 else (0, 1)
        return width if width == height and width <= 512 else None

    def summary(self, measured: Summary | None) -> Summary:
        """ADM's batch carries the moments of all ImageNet. Its images serve only for precision and recall."""
        if measured and not self.stored:
            return measured
        arrays = {
            key: torch.from_numpy(array) for key, array in self.stored.items() if array.dtype.kind == "f"
        }
        moments = {key: (arrays[mu], arrays[sigma]) for key, (mu, sigma) in ARRAYS.items() if mu in arrays}
        kept = {key: rows for key, rows in arrays.items() if key in ("pool", "logits")}
        count = int(self.stored["count"]) if "count" in self.stored else None
        return Summary(moments, measured.kept if measured else kept, count)


def common_size(sides: list[Side], asked: int | None) -> int:
    """The size at which both sides are cropped. The generated one comes first."""
    fixed = [size for side in sides if (size := side.fixed_size())]
    size = asked or sides[0].square_size() or next(iter(fixed), 256)
    for made_at in fixed:
        cause = f"the moments are of {made_at}-pixel crops, not {size}"
        require(made_at == size, f"{cause}. Pass --size {made_at}")
    return size


def network_name(features: str, weights: Path | None) -> str:
    """Moments made with other weights must not pass for these."""
    if weights is None:
        return features
    with reading(weights, "weights"), open(weights, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    return features if digest == INCEPTION_SHA256 else f"{features} with weights {digest}"
