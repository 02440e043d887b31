"""What a training step sees: its images, flips, labels, times and noise, and which images are held out.

Everything random is a function of the seed and the step. So a resumed run needs no generator state, and
accumulation and the number of processes change only rounding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flow import Stats
from support.cache import Cache
from support.devices import RANK, WORLD, prefetch
from support.files import read_tensors, write_tensors

HOLD_OUT_EVERY = 50
LEAST_HELD_OUT = 4  # fewer would measure nothing
MOST_HELD_OUT = 256
SPLIT_ARRAYS = ("training", "held_out", "seen", "unseen")


class Batch(NamedTuple):
    features: Tensor  # raw, in half precision: half the bytes to move to the GPU
    rows: np.ndarray  # in the cache
    labels: Tensor
    dropped: Tensor  # whether each one's condition is withheld
    u: Tensor  # uniform draws that become times
    seeds: list[int]  # one for each sample's noise
    share: float  # of the step's gradient, times the number of processes, since they average theirs


def noise_like(x: Tensor, seeds: Sequence[int]) -> Tensor:
    noise = torch.empty_like(x)
    generator = torch.Generator(x.device)
    for row, seed in zip(noise, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return noise


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of range(count), evenly spaced, so that a set ordered by class stays balanced."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


def spare(images: int) -> int:
    """How many a set should hold out at least: a tenth, up to 32."""
    return min(images // 10, 32) if images >= 10 * LEAST_HELD_OUT else 0


@dataclass
class Split:
    """A run's images: as rows of its cache, and as pixel hashes, which identify them in any other."""

    cache_id: str
    stats: Stats  # the cache's, which show whether its features are still the same
    training: np.ndarray
    held_out: np.ndarray
    seen: np.ndarray  # hashes of all that the weights have been trained on, by this run or an earlier one
    unseen: np.ndarray  # hashes of the held-out rows

    def save(self, path: Path) -> None:
        arrays = {key: torch.from_numpy(getattr(self, key)) for key in SPLIT_ARRAYS}
        write_tensors(path, arrays | vars(self.stats), {"cache_id": self.cache_id})

    @staticmethod
    def load(path: Path) -> "Split":
        tensors, info = read_tensors(path)
        arrays = {key: tensors[key].numpy() for key in SPLIT_ARRAYS}
        return Split(info["cache_id"], Stats(tensors["mean"], tensors["var"]), **arrays)


def split(
    cache: Cache, least: int | None, source: Split | None = None, rows: np.ndarray | None = None
) -> Split:
    """Hold out every 50th image of a class, or else `least` of them, which by default is what can be spared.

    A fine-tune also holds out what its `source` did, and never validates on what that was trained on.
    """
    rows = np.arange(len(cache)) if rows is None else rows
    order = rows[np.argsort(cache.labels[rows], kind="stable")]
    labels = cache.labels[order]
    hashes = cache.hashes[order]
    place = np.arange(len(order)) - np.searchsorted(labels, labels)  # within the class
    chosen = np.flatnonzero(place % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1)
    chosen = chosen[spread(len(chosen), MOST_HELD_OUT)]
    wanted = spare(len(rows)) if least is None else least
    if len(chosen) < wanted:
        candidates = np.flatnonzero(place % 2 == 1)  # so every class keeps at least half of its images
        chosen = candidates[spread(len(candidates), wanted)]
    out = np.isin(np.arange(len(order)), chosen)
    if source:
        out |= np.isin(hashes, source.unseen) & (place > 0)
        if least is None:  # those that were asked for stay out, since compare.py judges by them
            out &= ~np.isin(hashes, source.seen)
            out &= out.sum() >= LEAST_HELD_OUT
    seen = np.union1d(hashes[~out], source.seen if source else hashes[:0])
    unseen = out & ~np.isin(hashes, seen)  # a set may hold a photo twice
    return Split(cache.info["id"], cache.stats, np.sort(order[~out]), order[unseen], seen, hashes[unseen])


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass
class Batches:
    cache: Cache
    rows: np.ndarray  # to train on
    batch: int  # over all processes
    micro_batch: int
    seed: int
    label_dropout: float

    def choose(self, step: int) -> np.ndarray:
        """The step's rows. Epochs follow each other without a gap."""
        count = len(self.rows)
        epochs, places = np.divmod(step * self.batch + np.arange(self.batch), count)
        parts = [epoch_order(count, self.seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]
        return self.rows[np.concatenate(parts)]

    def draw(self, step: int) -> list[Batch]:
        """This process's share of one step's batch, cut into micro-batches."""
        rows = self.choose(step)
        rng = np.random.default_rng([self.seed, 1, step])
        labels = torch.from_numpy(self.cache.labels[rows])
        dropped = torch.from_numpy(rng.random(self.batch) < self.label_dropout)
        u = torch.from_numpy(rng.random(self.batch, np.float32))
        mirrored = rng.random(self.batch) < 0.5
        seeds = rng.integers(2**62, size=self.batch)

        def micro_batch(part: np.ndarray) -> Batch:
            features = self.cache.read(rows[part], mirrored[part], pin=torch.cuda.is_available())
            share = len(part) * WORLD / self.batch
            return Batch(
                features, rows[part], labels[part], dropped[part], u[part], seeds[part].tolist(), share
            )

        mine = np.array_split(np.arange(self.batch), WORLD)[RANK]
        return [micro_batch(part) for part in np.array_split(mine, math.ceil(len(mine) / self.micro_batch))]

    def between(self, start: int, stop: int) -> Iterator[list[Batch]]:
        return prefetch(self.draw, range(start, stop), threads=2)
