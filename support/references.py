"""The two sides of a score: images, saved moments, or a published reference by name."""

import hashlib
import json
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import download, official
from support.batches import spread
from support.classes import are_numbers, folder_names
from support.cli import say
from support.devices import first_then_all
from support.errors import reading, require
from support.files import atomic
from support.images import Images
from support.pixels import RAW
from support.pretrained import INCEPTION_SHA256

ADM = "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet/256"
NAMED = {  # url, size, checksum
    "imagenet256": (
        f"{official.GITHUB}/fid_stats/imagenet256_stats.npz",
        "about 34 MB",
        "git:3c94ea961be94d06efa9e5bf4da71eff52deaebb",
    ),
    "imagenet256-adm": (
        f"{ADM}/VIRTUAL_imagenet256_labeled.npz",
        "2.0 GB",
        "b32732719497e42660a9affb4a966068cba0855ac449b82015e34ec376d20758",
    ),
}
ARRAYS = {"pool": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}  # ADM's names for the moments
NOTABLE_MIX = 0.05


@dataclass
class Summary:
    """All that the scores need of a set of images."""

    moments: dict[str, tuple[Tensor, Tensor]]  # mean and covariance of "pool" and "spatial"
    kept: dict[str, Tensor]  # "pool" and "logits" of individual images, up to a limit
    count: int | None


class Side:
    """`stored` moments, `images`, or, for ADM's reference batch, both."""

    def __init__(self, name: str, network: str, generated: bool = False) -> None:
        self.name = name
        path = Path(name)
        if name in NAMED:
            usable = network.startswith("inception") or "adm" in name
            require(usable, f"{name} holds inception moments, not {network}")
            url, size, checksum = NAMED[name]
            advice = "Get the file elsewhere and pass its path"
            path = first_then_all(lambda: download.from_url(url, size, advice, checksum))
        self.stored: dict[str, np.ndarray] = {}
        has_images = True
        if path.is_file() and zipfile.is_zipfile(path) and path.suffix.lower() != ".zip":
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
        self.images = None
        if has_images or not self.stored:
            self.images = Images(path, samples_first=generated, need_labels=False)

    def fixed_size(self) -> int | None:
        """That of the crops which the moments were made from."""
        if "size" in self.stored:
            return int(self.stored["size"])
        return 256 if self.name in NAMED else None

    def square_size(self) -> int | None:
        """The common side of a set of square images before any resizing, judged by a few of them."""
        if self.images is None:
            return int(self.stored.get("square_size", 0)) or None
        sizes = {size for size in map(self.images.native_size, spread(len(self.images), 16)) if size}
        width, height = sizes.pop() if len(sizes) == 1 else (0, 1)
        return width if width == height and width <= 512 else None

    def skipped(self) -> list[str]:
        return sorted(map(self.images.name, self.images.skipped)) if self.images else []

    def class_counts(self) -> dict[str, int]:
        """Under the names that a folder of samples would give them. Empty if it has no labels."""
        if self.images is None:
            return json.loads(str(self.stored.get("classes", "{}")))
        if not self.images.stated:
            return {}
        names = folder_names(self.images.classes)
        return Counter(names[label] for label in np.delete(self.images.labels, list(self.images.skipped)))

    def save(self, path: Path, summary: Summary, network: str, size: int) -> None:
        arrays: dict[str, Any] = {"features": network, "size": size, "count": summary.count, **summary.kept}
        arrays |= {"square_size": self.square_size() or 0, "classes": json.dumps(self.class_counts())}
        arrays["pixels"] = self.images.pixels if self.images else ""
        for key, moments in summary.moments.items():
            arrays |= dict(zip(ARRAYS[key], moments, strict=True))
        require(not path.exists(), f"another job has written {path} meanwhile. Choose another --save")
        with atomic(path) as scratch, open(scratch, "wb") as file:
            np.savez(file, **arrays)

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
    generated = sides[0].square_size()
    fixed = [size for side in sides if (size := side.fixed_size())]
    size = asked or sides[0].fixed_size() or generated or next(iter(fixed), 256)
    if generated and len(sides) == 2:
        # Enlarged samples lack detail that the real images have, and the score would count that against them.
        largest = max([size, *fixed])
        detail = min(largest, sides[1].square_size() or largest)
        cause = f"the generated images have {generated} pixels, and would be enlarged to {largest}"
        advice = f"Score against the real images, or moments of them, at --size {generated}"
        require(detail <= generated, f"{cause}. {advice}")
    for made_at in fixed:
        cause = f"the moments are of {made_at}-pixel crops, not {size}"
        require(made_at == size, f"{cause}. Pass --size {made_at}, or save them again at --size {size}")
    return size


def read_alike(sides: list[Side], raw_pixels: bool) -> None:
    """Images are read as the other side's were when its moments were saved, if those record it."""
    ways = {str(side.stored["pixels"]) for side in sides if "pixels" in side.stored}
    if raw_pixels:
        ways.add(RAW)
    cause = "only one side is read with --raw-pixels"
    require(len(ways) < 2, f"{cause}. Leave that flag out, or save the moments again with it")
    for side in sides:
        if side.images and RAW in ways:
            side.images.pixels = RAW


def compare_classes(generated: Side, real: Side) -> dict[str, Any]:
    """The share of the generated images that would have to change class for the two mixes to match."""
    ours, theirs = generated.class_counts(), real.class_counts()
    if not ours or not theirs or are_numbers(ours) != are_numbers(theirs):  # numbers do not match names
        return {}
    scale = sum(ours.values()) / sum(theirs.values())
    surplus = sum(max(count - scale * theirs.get(name, 0), 0) for name, count in ours.items())
    difference = surplus / sum(ours.values())
    if difference > NOTABLE_MIX:
        say(f"note: the two sides' mixes of classes differ by {difference:.0%}, which raises the distance")
    return {"class_mix_difference": difference}


def network_name(features: str, weights: Path | None) -> str:
    """Moments made with other weights must not pass for these."""
    if weights is None:
        return features
    with reading(weights, "weights"), open(weights, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return features if digest == INCEPTION_SHA256 else f"{features} with weights {digest[:8]}"
