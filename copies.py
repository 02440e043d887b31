"""Does a run copy its training images? Find each sample's nearest one, and do the same for held-out images.

Nearness is the cosine between all of two images' standardised patch features: 1 for a copy.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Cache, pixel_hashes
from decoders import Decoder
from figures import save_sheet
from images import Images, spread
from runtime import UserError, say

CHUNK, SHOWN = 128, 10


def nearest(cache: Cache, queries: Tensor, rows: np.ndarray, own: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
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
    """The pixels of these rows, unless the images have gone from where they were encoded."""
    wanted = cache.hashes[rows].tolist()
    found: dict[int, Tensor] = {}
    with suppress(UserError):
        images = Images(Path(cache.info["source"]))
        indices = np.unique(rows[:, None] + np.arange(len(cache.info["skipped"]) + 1))  # skips shift the rows
        for _, pixels in images.batches(indices[indices < len(images)], cache.size, CHUNK):
            found |= {key: image for key, image in zip(pixel_hashes(pixels), pixels, strict=True) if key in wanted}
    return torch.stack([found[key] for key in wanted]) if found.keys() == set(wanted) else None


def check(
    cache: Cache, samples: Tensor, training: np.ndarray, held_out: np.ndarray, decoder: Decoder, path: Path
) -> dict[str, float]:
    """Compare raw features with the `training` rows, and draw the nearest pairs of each kind."""

    def pictures(rows: np.ndarray, views: np.ndarray | int) -> Tensor:
        pixels = originals(cache, rows)
        if pixels is None:
            say(f"the cache's images are no longer at {cache.info['source']}, so {path} shows them decoded")
            pixels = decoder.pixels(cache.read(rows))
        return torch.where(torch.tensor(views).bool().view(-1, 1, 1, 1), pixels.flip(2), pixels)

    # With nothing held out, a training image's nearest other one measures the same thing.
    probes = held_out if len(held_out) else training[spread(len(training), len(samples))]
    sheet, result = [], {}
    for name, queries, own in (("sample", samples, np.array([-1])), ("held_out", cache.read(probes), probes)):
        cosines, rows, views = nearest(cache, queries, training, own)
        shown = cosines.argsort(descending=True)[:SHOWN].numpy()
        pixels = decoder.pixels(samples[shown]) if name == "sample" else pictures(probes[shown], 0)
        sheet.append((name.replace("_", " "), pixels))
        caption = f"nearest, {cosines[shown[0]]:.2f} to {cosines[shown[-1]]:.2f}"
        sheet.append((caption, pictures(rows[shown], views[shown])))
        result[f"{name}_nearness"] = cosines.median().item()
    save_sheet(path, sheet)
    medians = "{sample_nearness:.2f} for samples, {held_out_nearness:.2f} for held-out images".format(**result)
    say(f"median cosine to the nearest training image: {medians}. A copy has 1. See {path}")
    return result
