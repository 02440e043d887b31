"""Writing the feature cache.

The images are cut into shards that depend only on their number. A shard has one writer and appears
whole or not at all, so a killed job resumes, and any number of machines can share the folder.
Of a finished cache, only the record of where its images are ever changes.
"""

import hashlib
import math
import shutil
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flow import Stats
from support.cache import FORMAT, pixel_hashes, save_stats
from support.cli import say
from support.devices import RANK, barrier, on_first
from support.errors import UserError, require
from support.files import (
    atomic,
    is_ours,
    is_vacant,
    read_json,
    read_metadata,
    read_tensors,
    require_held,
    require_space,
    write_json,
    write_tensors,
)
from support.images import Images
from support.pixels import RAW, UPRIGHT

MIN_SHARD = 64
MAX_SHARDS = 128  # each shard holds a file open, and macOS allows 256


class CacheWriter:
    def __init__(self, folder: Path, plan: dict[str, Any], count: int) -> None:
        """Check that `folder` is free, or holds the same job. Writes nothing."""
        self.folder = folder
        self.plan = {"format": FORMAT, **plan}
        self.stored: dict[str, Any] = {}
        if not is_vacant(folder):
            require(is_ours(folder / "cache.json"), f"{folder} holds other files. Choose another --out")
            self.stored = read_json(folder / "cache.json", "a cache", FORMAT)
            for key in ("encoder", "size", "flip"):
                cause = f"{folder} was made with {key} {self.stored[key]}, not {plan[key]}"
                require(self.stored[key] == plan[key], f"{cause}. Choose another --out")
            raw = self.stored.get("pixels") == RAW
            cause = f"{folder} was made {'with' if raw else 'without'} --raw-pixels"
            require(raw == (plan.get("pixels") == RAW), f"{cause}. Choose another --out")
            self.plan["pixels"] = self.stored.get("pixels", UPRIGHT)
        self.complete = "id" in self.stored
        length = max(MIN_SHARD, math.ceil(count / MAX_SHARDS))
        self.shards = [range(start, min(start + length, count)) for start in range(0, count, length)]
        self.todo = [k for k in range(len(self.shards)) if not self.is_done(k)]

    def is_done(self, shard: int) -> bool:
        return self.complete or (bool(self.stored) and self.receipt(shard).exists())

    def skipped(self, shards: Iterable[int]) -> list[str]:
        if self.complete:
            return self.stored["skipped"]
        return [name for shard in shards for name in sorted(read_metadata(self.receipt(shard)))]

    def recognize(self, images: Images) -> None:
        """Refuse other images or labels than those encoded so far. A copy of them is the same set."""
        images.pixels = self.plan.get("pixels", images.pixels)
        if not self.stored or on_first(lambda: self.matches(images)):
            return
        cause = f"{self.folder} was made from other images or labels, or they have changed"
        advice = "Choose another --out. To carry a run on with that cache, use train.py --init-from RUN"
        require(self.stored.get("refused"), f"{cause}. {advice}")
        self.stored = {}  # the user has mended the folder, as we asked: start again
        self.todo = list(range(len(self.shards)))

    def matches(self, images: Images) -> bool:
        done = [shard for shard in range(len(self.shards)) if self.is_done(shard)]
        covered = [index for shard in done for index in self.shards[shard]]
        rows = np.setdiff1d(covered, images.indices_of(self.skipped(done))).astype(int)
        if self.complete:
            stored = read_tensors(self.folder / "index.safetensors")[0]
            names = np.array(list(self.stored["classes"]))[stored["labels"].numpy()]
            if len(self.stored["classes"]) == len(images.classes) == 1:  # which is named after its folder
                names = np.repeat(images.classes, len(names))
            same_labels = np.array_equal(names, np.array(images.classes)[images.labels[rows]])
            hashes = stored["hashes"].tolist()
        else:
            pairs = [
                pair for shard in done for pair in read_tensors(self.receipt(shard))[0]["index"].tolist()
            ]
            same_labels = [label for label, _ in pairs] == images.labels[rows].tolist()
            hashes = [value for _, value in pairs]
        if not same_labels or self.stored["fingerprint"] == self.plan["fingerprint"]:
            return same_labels
        say(f"the files have been copied or touched since {self.folder} was made: comparing their pixels")
        found = (
            value
            for _, pixels in images.batches(rows, self.plan["size"], 32)
            for value in pixel_hashes(pixels)
        )
        return all(ours == theirs for ours, theirs in zip_longest(found, hashes))

    def retry(self, images: Images) -> None:
        """Plan to encode a shard again if a file that it skipped can be read now."""
        missing = images.indices_of(self.skipped(filter(self.is_done, range(len(self.shards)))))
        recovered = on_first(lambda: [i for i in missing if images.read([i], self.plan["size"])[0]])
        cause = f"{len(recovered)} image(s) that {self.folder} lacks can be read now, but it is finished"
        require(not (recovered and self.complete), f"{cause}. To include them, choose another --out")
        self.todo = sorted({*self.todo, *(index // len(self.shards[0]) for index in recovered)})

    def accept_losses(self, images: Images) -> None:
        """Or refuse them, and let the same command start again once the folder is mended."""
        if self.complete:
            return
        missing = images.indices_of(self.skipped(range(len(self.shards))))
        try:
            images.require_few_lost(missing, len(images))
        except UserError:
            write_json(self.folder / "cache.json", self.stored | self.plan | {"refused": True})
            raise
        if "earlier" in self.stored:  # see `Cache.rows_of`
            self.plan |= {"earlier": self.stored["earlier"], "missing": sorted(missing)}

    def receipt(self, shard: int) -> Path:
        return self.folder / "receipts" / f"{shard:03}.safetensors"

    def features(self, shard: int) -> Path:
        return self.folder / f"features-{shard:03}.bin"

    def require_space(self) -> None:
        needed = sum(len(self.shards[k]) for k in self.todo) * math.prod(self.plan["shape"]) * 2
        require_space({self.folder: needed}, "--no-flip halves it" if self.plan["flip"] else "Free some")

    def begin(self) -> None:
        barrier()  # every process has seen the same work to do
        if RANK == 0:
            for shard in self.todo:
                self.receipt(shard).unlink(missing_ok=True)
            if self.stored | self.plan != self.stored:  # a new cache, or images that have moved
                write_json(self.folder / "cache.json", self.stored | self.plan)
            if not self.stored:
                for shard in range(len(self.shards), MAX_SHARDS):  # of a larger set that was mended
                    self.features(shard).unlink(missing_ok=True)
        barrier()

    def write(
        self, shard: int, batches: Iterable[tuple[Tensor, Tensor, Tensor]], skipped: Iterable[str]
    ) -> None:
        """batches: (pixels, labels, features (B, views, 1+N, C)). `skipped` is read after them."""
        sums = torch.zeros(2, *self.plan["shape"][1:], dtype=torch.float64)
        index = list[tuple[int, int]]()
        with atomic(self.features(shard)) as scratch, open(scratch, "wb") as file:
            for pixels, labels, features in batches:
                require_held(self.folder)  # which also stops the other processes, long before a shard ends
                stored = features.half().cpu()
                file.write(stored.numpy().tobytes())
                exact = stored.double().flatten(0, 1)  # statistics of exactly what training will read
                sums += torch.stack([exact.sum(0), exact.square().sum(0)])
                index += zip(labels.tolist(), pixel_hashes(pixels), strict=True)
        receipt = {"sums": sums, "index": torch.tensor(index).long().view(-1, 2)}
        write_tensors(self.receipt(shard), receipt, list(skipped))

    def finish(self, classes: list[str]) -> None:
        """Merge the receipts. Only then does cache.json get the `id` that marks it complete."""
        if not self.complete:
            sums = torch.zeros(1)
            parts = []
            skipped = self.skipped(range(len(self.shards)))
            for shard in range(len(self.shards)):
                receipt = read_tensors(self.receipt(shard))[0]
                sums = sums + receipt["sums"]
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
