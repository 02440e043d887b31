"""Does a run copy its training images? Find each sample's nearest one, and do the same for held-out images.

Nearness is the cosine between all of two images' standardised patch features: 1 for a copy.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.batches import spread
from support.cache import Cache, pixel_hashes
from support.cli import say
from support.errors import UserError
from support.figures import save_sheet
from support.images import Images

CHUNK = 128
SHOWN = 10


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


def originals(cache: Cache, rows: np.ndarray) -> Tensor | None:
    """The pixels of these rows, unless the images have moved or changed since encoding."""
    wanted = cache.hashes[rows].tolist()
    found: dict[int, Tensor] = {}
    with suppress(UserError, OSError):
        images = Images.of_cache(cache.info)
        shifts = np.arange(len(cache.info["skipped"]) + 1)  # each skipped file moves the later rows
        indices = np.unique(rows[:, None] + shifts)
        for _, pixels in images.batches(indices[indices < len(images)], cache.size, CHUNK):
            hashed = zip(pixel_hashes(pixels), pixels, strict=True)
            found |= {key: image for key, image in hashed if key in wanted}
    return torch.stack([found[key] for key in wanted]) if found.keys() == set(wanted) else None


def check(
    cache: Cache,
    samples: Tensor,
    training: np.ndarray,
    held_out: np.ndarray,
    decode: Callable[[Tensor], Tensor],
    path: Path,
) -> dict[str, float]:
    """Compare raw features with the `training` rows, and draw the nearest pairs of each kind."""
    # With nothing held out, a training image's nearest other one measures the same thing.
    kind = "held-out" if len(held_out) else "other training"
    probes = held_out if len(held_out) else training[spread(len(training), len(samples))]
    own = np.concatenate([np.full(len(samples), -1), probes])
    cosines, rows, views = nearest(cache, torch.cat([samples, cache.read(probes)]), training, own)
    fake, real = cosines.split([len(samples), len(probes)])
    top_fake, top_real = (part.argsort(descending=True)[:SHOWN].numpy() for part in (fake, real))

    top = np.concatenate([top_fake, len(samples) + top_real])
    shown = np.concatenate([rows[top], probes[top_real]])
    pixels = originals(cache, shown)
    if pixels is None:
        say(f"{cache.info['source']} has moved or changed since encoding, so {path} shows decoded images")
        pixels = decode(cache.read(shown))
    mirrored = np.flatnonzero(views[top])
    pixels[mirrored] = pixels[mirrored].flip(2)
    near_fake, near_real, probed = pixels.split([len(top_fake), len(top_real), len(top_real)])
    sheet = [
        ("samples", decode(samples[top_fake])),
        (f"nearest, up to {fake.max():.2f}", near_fake),
        (f"{kind} images", probed),
        (f"nearest, up to {real.max():.2f}", near_real),
    ]
    save_sheet(path, sheet)

    ours = fake.median().item()
    theirs = real.median().item()
    medians = f"{ours:.2f} for samples, {theirs:.2f} for {kind} images"
    say(f"median cosine to the nearest training image: {medians}")
    say(f"a copy has 1. See {path}")
    return {"sample_nearness": ours, "held_out_nearness": theirs}
