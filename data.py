"""The feature cache on disk, writer beside reader. docs/formats.md lists its files.

The images are cut into shards that depend only on their number. A shard has one writer and appears
whole or not at all, so a killed job resumes, and any number of machines can share the folder.
"""

import hashlib
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime import atomic, is_vacant, read_json, read_tensors, require, write_json, write_tensors

FORMAT = 1
MIN_SHARD, MAX_SHARDS = 64, 128  # each mapped shard holds a file open, and macOS allows 256
VARIANCE_EPS = 1e-5


@dataclass
class Stats:
    """Element-wise standardisation (Sec. 3.1). mean, var: (1+N, C)."""

    mean: Tensor
    var: Tensor

    def to(self, device: torch.device) -> "Stats":
        return Stats(self.mean.to(device), self.var.to(device))

    def standardize(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / (self.var + VARIANCE_EPS).sqrt()

    def restore(self, x: Tensor) -> Tensor:
        return x * (self.var + VARIANCE_EPS).sqrt() + self.mean

    def save(self, folder: Path) -> None:
        write_tensors(folder / "stats.safetensors", vars(self))

    @staticmethod
    def load(folder: Path) -> "Stats":
        return Stats(**read_tensors(folder / "stats.safetensors")[0])


def pixel_hashes(pixels: Tensor) -> list[int]:
    """Identify crops by content, so that a cache finds its images again after they are moved or renamed."""
    return [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:7]) for image in pixels.numpy()]


class CacheWriter:
    def __init__(self, folder: Path, plan: dict[str, Any], count: int) -> None:
        """Check that `folder` is free, or holds the same job. Writes nothing."""
        self.folder, self.plan = folder, {"format": FORMAT, **plan}
        self.complete = False
        if not is_vacant(folder):
            require((folder / "cache.json").exists(), f"{folder} holds other files. Choose another --out")
            stored = read_json(folder / "cache.json", "a cache", FORMAT)
            for key in ("encoder", "size", "flip"):
                advice = f"{folder} was made with {key} {stored[key]}, not {plan[key]}. Choose another --out"
                require(stored[key] == plan[key], advice)
            advice = f"{folder} was made from other images, or they have changed. Choose another --out"
            require(stored["fingerprint"] == plan["fingerprint"], advice)
            self.complete = "id" in stored
        length = max(MIN_SHARD, math.ceil(count / MAX_SHARDS))
        self.shards = [range(start, min(start + length, count)) for start in range(0, count, length)]
        self.todo = [k for k in range(len(self.shards)) if not self.complete and not self.receipt(k).exists()]

    def receipt(self, shard: int) -> Path:
        return self.folder / "receipts" / f"{shard:03}.safetensors"

    def require_space(self) -> None:
        needed = sum(len(self.shards[k]) for k in self.todo) * math.prod(self.plan["shape"]) * 2
        free = shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free
        advice = f"the cache needs {needed / 1e9:.1f} GB, but the disk of {self.folder} has {free / 1e9:.1f} GB free"
        require(needed <= free, advice + (". --no-flip halves it" if self.plan["flip"] else ""))

    def begin(self) -> None:
        if not self.complete:
            write_json(self.folder / "cache.json", self.plan)

    def write(self, shard: int, batches: Iterable[tuple[Tensor, Tensor, Tensor]], skipped: list[str]) -> None:
        """batches: (pixels, labels, features (B, views, 1+N, C)). `skipped` fills up as they are read."""
        sums, index = torch.zeros(2, *self.plan["shape"][1:], dtype=torch.float64), list[tuple[int, int]]()
        with atomic(self.folder / f"features-{shard:03}.bin") as scratch, open(scratch, "wb") as file:
            for pixels, labels, features in batches:
                stored = features.half().cpu()
                file.write(stored.numpy().tobytes())
                exact = stored.double().flatten(0, 1)  # statistics of exactly what training will read
                sums += torch.stack([exact.sum(0), exact.square().sum(0)])
                index += zip(labels.tolist(), pixel_hashes(pixels), strict=True)
        write_tensors(self.receipt(shard), {"sums": sums, "index": torch.tensor(index).long().view(-1, 2)}, skipped)

    def finish(self, classes: list[str]) -> None:
        """Merge the receipts. Only then does cache.json get the `id` that marks it complete."""
        if not self.complete:
            sums, parts, skipped = torch.zeros(1), [], list[str]()
            for shard in range(len(self.shards)):
                receipt, failures = read_tensors(self.receipt(shard))
                sums, skipped = sums + receipt["sums"], skipped + sorted(failures)
                parts.append(receipt["index"])
            labels, hashes = torch.cat(parts).T
            present, labels, counts = labels.unique(return_inverse=True, return_counts=True)  # a class may be empty
            mean, square = sums / (len(labels) * self.plan["shape"][0])
            Stats(mean.float(), (square - mean**2).clamp_min(0).float()).save(self.folder)
            write_tensors(self.folder / "index.safetensors", {"labels": labels, "hashes": hashes})
            named = {classes[label]: count for label, count in zip(present.tolist(), counts.tolist(), strict=True)}
            content = repr((self.plan["encoder"], self.plan["shape"], named)).encode()
            identity = hashlib.sha256(content + torch.cat([labels, hashes]).numpy().tobytes()).hexdigest()[:16]
            facts = {"classes": named, "skipped": skipped, "shards": [len(part) for part in parts], "id": identity}
            write_json(self.folder / "cache.json", self.plan | facts)
        shutil.rmtree(self.folder / "receipts", ignore_errors=True)


class Cache:
    def __init__(self, folder: Path) -> None:
        require((folder / "cache.json").exists(), f"no cache at {folder}. Make one with encode.py --images PATH")
        self.folder, self.info = folder, read_json(folder / "cache.json", "a cache", FORMAT)
        require("id" in self.info, f"{folder} is half-written. Run the same encode.py command again to finish it")
        self.encoder, self.size, self.classes = self.info["encoder"], self.info["size"], list(self.info["classes"])
        self.views, self.tokens, self.channels = shape = self.info["shape"]
        self.stats = Stats.load(folder)
        index = read_tensors(folder / "index.safetensors")[0]
        self.labels, self.hashes = index["labels"].numpy(), index["hashes"].numpy()
        self.starts = np.cumsum([0, *self.info["shards"]])
        self.shards = {}
        for shard, count in enumerate(self.info["shards"]):
            path = folder / f"features-{shard:03}.bin"
            require(path.stat().st_size == 2 * count * math.prod(shape), f"{path} has the wrong length. Encode again")
            if count:
                self.shards[shard] = np.asarray(np.memmap(path, np.float16, "r", shape=(count, *shape)))

    def __len__(self) -> int:
        return len(self.labels)

    def find(self, pixels: Tensor) -> tuple[np.ndarray, Tensor]:
        """The row and the pixels of each of these crops that the cache holds. Identical crops count once."""
        place = {value: index for index, value in enumerate(pixel_hashes(pixels))}
        rows = np.flatnonzero(np.isin(self.hashes, list(place)))
        row_of = dict(zip(self.hashes[rows].tolist(), rows, strict=True))
        return np.array(list(row_of.values()), int), pixels[[place[value] for value in row_of]]

    def read(self, rows: np.ndarray, mirrored: np.ndarray | bool = False, pin: bool = False) -> Tensor:
        """Raw features, (B, 1+N, C) in half precision. A cache without flips ignores `mirrored`."""
        batch = torch.empty(len(rows), self.tokens, self.channels, dtype=torch.float16, pin_memory=pin)
        shards = np.searchsorted(self.starts, rows, side="right") - 1
        views = np.broadcast_to(mirrored, len(rows)).astype(int) % self.views
        for slot, shard, row, view in zip(batch.numpy(), shards, rows - self.starts[shards], views, strict=True):
            slot[:] = self.shards[shard][row, view]
        return batch
