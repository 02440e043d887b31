"""The feature cache on disk, writer beside reader. docs/formats.md lists its files.

The images are cut into shards that depend only on their number. A shard has one writer and appears
whole or not at all, so a killed job resumes, and any number of machines can share the folder.
"""

import hashlib
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flow import Stats
from support.errors import require
from support.files import atomic, is_vacant, read_json, read_tensors, write_json, write_tensors
from support.parallel import RANK, barrier

FORMAT = 1
MIN_SHARD = 64
MAX_SHARDS = 128  # each mapped shard holds a file open, and macOS allows 256


def save_stats(folder: Path, stats: Stats) -> None:
    write_tensors(folder / "stats.safetensors", vars(stats))


def load_stats(folder: Path) -> Stats:
    return Stats(**read_tensors(folder / "stats.safetensors")[0])


def pixel_hashes(pixels: Tensor) -> list[int]:
    """Identify crops by content, so that a cache finds its images again after they are moved or renamed."""
    return [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:7]) for image in pixels.numpy()]


class CacheWriter:
    def __init__(self, folder: Path, plan: dict[str, Any], count: int) -> None:
        """Check that `folder` is free, or holds the same job. Writes nothing."""
        self.folder = folder
        self.plan = {"format": FORMAT, **plan}
        self.complete = False
        if not is_vacant(folder):
            require((folder / "cache.json").exists(), f"{folder} holds other files. Choose another --out")
            stored = read_json(folder / "cache.json", "a cache", FORMAT)
            for key in ("encoder", "size", "flip"):
                cause = f"{folder} was made with {key} {stored[key]}, not {plan[key]}"
                require(stored[key] == plan[key], f"{cause}. Choose another --out")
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
        existing = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        room = f"the disk of {self.folder} has {free / 1e9:.1f} GB free"
        advice = ". --no-flip halves it" if self.plan["flip"] else ""
        require(needed <= free, f"the cache needs {needed / 1e9:.1f} GB, but {room}{advice}")

    def begin(self) -> None:
        barrier()  # every process has seen the same work to do
        if RANK == 0 and not self.complete:
            write_json(self.folder / "cache.json", self.plan)
        barrier()

    def write(self, shard: int, batches: Iterable[tuple[Tensor, Tensor, Tensor]], skipped: list[str]) -> None:
        """batches: (pixels, labels, features (B, views, 1+N, C)). `skipped` fills up as they are read."""
        sums = torch.zeros(2, *self.plan["shape"][1:], dtype=torch.float64)
        index = list[tuple[int, int]]()
        with atomic(self.folder / f"features-{shard:03}.bin") as scratch, open(scratch, "wb") as file:
            for pixels, labels, features in batches:
                stored = features.half().cpu()
                file.write(stored.numpy().tobytes())
                exact = stored.double().flatten(0, 1)  # statistics of exactly what training will read
                sums += torch.stack([exact.sum(0), exact.square().sum(0)])
                index += zip(labels.tolist(), pixel_hashes(pixels), strict=True)
        receipt = {"sums": sums, "index": torch.tensor(index).long().view(-1, 2)}
        write_tensors(self.receipt(shard), receipt, skipped)

    def finish(self, classes: list[str]) -> None:
        """Merge the receipts. Only then does cache.json get the `id` that marks it complete."""
        if not self.complete:
            sums = torch.zeros(1)
            parts = []
            skipped = list[str]()
            for shard in range(len(self.shards)):
                receipt, failures = read_tensors(self.receipt(shard))
                sums = sums + receipt["sums"]
                skipped = skipped + sorted(failures)
                parts.append(receipt["index"])
            labels, hashes = torch.cat(parts).T
            # Renumbered, since a class may have no readable image.
            present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
            mean, square = sums / (len(labels) * self.plan["shape"][0])
            save_stats(self.folder, Stats(mean.float(), (square - mean**2).clamp_min(0).float()))
            write_tensors(self.folder / "index.safetensors", {"labels": labels, "hashes": hashes})
            named = {classes[y]: count for y, count in zip(present.tolist(), counts.tolist(), strict=True)}
            content = repr((self.plan["encoder"], self.plan["shape"], named)).encode()
            content += torch.cat([labels, hashes]).numpy().tobytes()
            identity = hashlib.sha256(content).hexdigest()[:16]
            facts = {"classes": named, "skipped": skipped, "shards": list(map(len, parts)), "id": identity}
            write_json(self.folder / "cache.json", self.plan | facts)
        shutil.rmtree(self.folder / "receipts", ignore_errors=True)


class Cache:
    def __init__(self, folder: Path) -> None:
        advice = "Make one with `python encode.py --images PATH`"
        require((folder / "cache.json").exists(), f"no cache at {folder}. {advice}")
        self.folder = folder
        self.info = read_json(folder / "cache.json", "a cache", FORMAT)
        require("id" in self.info, f"{folder} is half-written. Repeat the encode.py command to finish it")
        self.encoder = self.info["encoder"]
        self.size = self.info["size"]
        self.classes = list(self.info["classes"])
        self.views, self.tokens, self.channels = shape = self.info["shape"]
        self.stats = load_stats(folder)
        index = read_tensors(folder / "index.safetensors")[0]
        self.labels = index["labels"].numpy()
        self.hashes = index["hashes"].numpy()
        self.starts = np.cumsum([0, *self.info["shards"]])
        self.shards = {}
        for shard, count in enumerate(self.info["shards"]):
            path = folder / f"features-{shard:03}.bin"
            whole = path.stat().st_size == 2 * count * math.prod(shape)
            require(whole, f"{path} has the wrong length. Encode again")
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
        for slot, shard, row, view in zip(batch.numpy(), shards, rows, views, strict=True):
            slot[:] = self.shards[shard][row - self.starts[shard], view]
        return batch
