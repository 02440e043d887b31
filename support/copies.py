"""Does a run copy its training images? Find each sample's nearest one, and do the same for held-out images.

Nearness is the cosine between all of two images' standardised patch features: 1 for a copy.
It reads only the cache, so the sheet shows every image decoded.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.batches import spread
from support.cache import Cache
from support.cli import say
from support.figures import save_sheet

CHUNK = 128
SHOWN = 10  # also the fewest real images that give a median worth comparing with
MOST_VALUES = 2**29  # a gigabyte of the cache, which takes seconds


def nearest(
    cache: Cache, queries: Tensor, rows: np.ndarray, own: np.ndarray
) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """For each query's raw features, the best cosine, row and view. Query i may not match row own[i]."""

    def directions(raw: Tensor) -> Tensor:
        return F.normalize(cache.stats.standardize(raw)[:, 1:].flatten(1))

    queries = directions(queries)
    cosines = torch.empty(len(queries), cache.views, len(rows))
    for start in range(0, len(rows), CHUNK):
        part = slice(start, start + CHUNK)
        for view in range(cache.views):
            cosines[:, view, part] = queries @ directions(cache.read(rows[part], bool(view))).T
    cosines.masked_fill_(torch.from_numpy(own[:, None, None] == rows), -1)
    best, place = cosines.flatten(1).max(dim=1)
    views, places = np.divmod(place.numpy(), len(rows))
    return best, rows[places], views


def check(
    cache: Cache,
    samples: Tensor,
    training: np.ndarray,
    held_out: np.ndarray,
    decode: Callable[[Tensor], Tensor],
    path: Path,
) -> dict[str, float]:
    """Compare raw features with the `training` rows, and draw the nearest pairs of each kind."""
    most = MOST_VALUES // (cache.views * cache.tokens * cache.channels)
    if len(training) > most:
        say(f"the copy check searches {most} of these classes' {len(training)} training images")
        training = training[spread(len(training), most)]
    kind = "held-out"
    probes = held_out
    if len(held_out) < SHOWN:  # a training image's nearest other one measures the same thing
        kind = "other training"
        probes = training[spread(len(training), len(samples))]
    own = np.concatenate([np.full(len(samples), -1), probes])
    cosines, rows, views = nearest(cache, torch.cat([samples, cache.read(probes)]), training, own)
    fake, real = cosines.split([len(samples), len(probes)])
    top_fake, top_real = (part.argsort(descending=True)[:SHOWN].numpy() for part in (fake, real))

    def neighbours(queries: np.ndarray) -> Tensor:
        return decode(cache.read(rows[queries], views[queries]))

    sheet = [
        ("samples", decode(samples[top_fake])),
        (f"nearest, up to {fake.max():.2f}", neighbours(top_fake)),
        (f"{kind} images", decode(cache.read(probes[top_real]))),
        (f"nearest, up to {real.max():.2f}", neighbours(len(samples) + top_real)),
    ]
    save_sheet(path, sheet)

    ours = fake.median().item()
    theirs = real.median().item()
    medians = f"{ours:.2f} for samples, {theirs:.2f} for {kind} images"
    say(f"median cosine to the nearest training image: {medians}")
    say(f"a copy has 1. See {path}")
    return {"sample_nearness": ours, "held_out_nearness": theirs}
