"""What a training step sees: its images, flips, labels, times and noise, and which images are held out.

Everything random is a function of the seed and the step. So a resumed run needs no generator state, and
accumulation and the number of processes change only rounding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from support.cache import Cache
from support.devices import RANK, WORLD, prefetch

HOLD_OUT_EVERY = 50
MOST_HELD_OUT = 256


class Batch(NamedTuple):
    features: Tensor  # raw, in half precision: half the bytes to move to the GPU
    y: Tensor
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
    """How many a set should hold out at least: a tenth, up to 32. Fewer than 4 would measure nothing."""
    return min(images // 10, 32) if images >= 40 else 0


def split(cache: Cache, identity: str, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows: every 50th image of a class is held out, or else `least` of them."""
    rows = cache.rows_of(identity)
    order = rows[np.argsort(cache.labels[rows], kind="stable")]
    labels = cache.labels[order]
    place = np.arange(len(order)) - np.searchsorted(labels, labels)  # within the class
    held_out = order[place % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1]
    held_out = held_out[spread(len(held_out), MOST_HELD_OUT)]
    if len(held_out) < least:
        candidates = order[place % 2 == 1]  # so every class keeps at least half of its images
        held_out = candidates[spread(len(candidates), least)]
    training = np.setdiff1d(rows, held_out)
    unseen = ~np.isin(cache.hashes[held_out], cache.hashes[training])  # a set may hold a photo twice
    return training, held_out[unseen]


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass
class Batches:
    cache: Cache
    rows: np.ndarray  # to train on
    held_out: np.ndarray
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
        dropped = rng.random(self.batch) < self.label_dropout
        y = torch.from_numpy(np.where(dropped, len(self.cache.classes), self.cache.labels[rows]))
        u = torch.from_numpy(rng.random(self.batch, np.float32))
        mirrored = rng.random(self.batch) < 0.5
        seeds = rng.integers(2**62, size=self.batch)

        def micro_batch(part: np.ndarray) -> Batch:
            features = self.cache.read(rows[part], mirrored[part], pin=torch.cuda.is_available())
            return Batch(features, y[part], u[part], seeds[part].tolist(), len(part) * WORLD / self.batch)

        mine = np.array_split(np.arange(self.batch), WORLD)[RANK]
        return [micro_batch(part) for part in np.array_split(mine, math.ceil(len(mine) / self.micro_batch))]

    def between(self, start: int, stop: int) -> Iterator[list[Batch]]:
        return prefetch(self.draw, range(start, stop), threads=2)
