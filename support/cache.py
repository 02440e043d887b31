"""Reading the feature cache. docs/formats.md lists its files."""

import hashlib
import math
import mmap
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flow import Stats
from support.errors import require
from support.files import read_json, read_tensors, write_tensors

FORMAT = 1
ROUNDING = 1e-3  # between machines, relative to a token's length


def save_stats(folder: Path, stats: Stats) -> None:
    write_tensors(folder / "stats.safetensors", vars(stats))


def load_stats(folder: Path) -> Stats:
    return Stats(**read_tensors(folder / "stats.safetensors")[0])


def pixel_hashes(pixels: Tensor) -> list[int]:
    """Identify crops by content, so that a cache finds its images again after they are moved or renamed."""
    return [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:7]) for image in pixels.numpy()]


class Cache:
    def __init__(self, folder: Path) -> None:
        advice = "Make one with `python encode.py --images PATH`, or start with `python demo.py`"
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
        self.maps = {}
        self.shards = {}  # the same bytes, as (images x views, 1+N, C)
        for shard, count in enumerate(self.info["shards"]):
            path = folder / f"features-{shard:03}.bin"
            whole = path.stat().st_size == 2 * count * math.prod(shape)
            require(whole, f"{path} has the wrong length. Encode again")
            if count:
                with open(path, "rb") as file:
                    self.maps[shard] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.shards[shard] = np.frombuffer(self.maps[shard], np.float16).reshape(-1, *shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def rows_of(self, identity: str) -> np.ndarray:
        """The rows that it had under that id, or none. A stored cache may have gained skipped files."""
        if identity == self.info["id"]:
            return np.arange(len(self))
        missing_then = self.info.get("earlier", {}).get(identity)
        if missing_then is None or not set(self.info["missing"]) <= set(missing_then):
            return np.arange(0)
        images = np.delete(np.arange(len(self) + len(self.info["missing"])), self.info["missing"])
        return np.flatnonzero(~np.isin(images, missing_then))

    def has_features(self, stats: Stats) -> bool:
        """Are these its statistics? The id covers only pixels and labels, since features vary by rounding."""
        ours, theirs = (torch.cat([one.mean, one.var.sqrt()], dim=1) for one in (self.stats, stats))
        return bool(((ours - theirs).norm(dim=1) <= ROUNDING * ours.norm(dim=1)).all())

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
        places = (rows - self.starts[shards]) * self.views + views
        length = 2 * self.tokens * self.channels
        for shard, place in zip(shards.tolist(), places.tolist(), strict=True):
            # Ask for just these bytes. Left to itself, the system reads five times as many from a cold disk.
            slack = place * length % mmap.PAGESIZE
            self.maps[shard].madvise(mmap.MADV_WILLNEED, place * length - slack, slack + length)
        for slot, shard, place in zip(batch.numpy(), shards.tolist(), places.tolist(), strict=True):
            slot[:] = self.shards[shard][place]
        return batch
