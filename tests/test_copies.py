from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import TINY_DECODER, TINY_ENCODER, write_cache
from PIL import Image

from support import copies, decoders
from support.cache import Cache


def test_the_nearest_image_is_the_one_a_full_search_finds(monkeypatch):
    monkeypatch.setattr(copies, "CHUNK", 7)
    features = torch.randn(30, 2, 17, 24, generator=torch.Generator().manual_seed(0)).half().float()
    cache = Cache(write_cache(Path("cache"), features, torch.zeros(30).long(), ["a"]))
    x = ((features - features.mean((0, 1))) / features.std((0, 1), correction=0))[:, :, 1:].flatten(2)
    cosines, rows, views = copies.nearest(cache, features[:5, 0], np.arange(2, 30), own=np.arange(5))
    for query in range(5):
        others = [(row, view) for row in range(2, 30) for view in (0, 1) if row != query]
        best = max((torch.cosine_similarity(x[query, 0], x[place], dim=0).item(), *place) for place in others)
        assert (cosines[query].item(), rows[query], views[query]) == pytest.approx(best, abs=1e-4)


def made_up(count):
    features = torch.randn(count, 2, 17, 24, generator=torch.Generator().manual_seed(0))
    return Cache(write_cache(Path("cache"), features, torch.zeros(count).long(), ["a"]))  # with no source


def check(cache, samples, training, held_out):
    decoder = decoders.read(TINY_DECODER, TINY_ENCODER, 64)
    return copies.check(cache, samples, training, held_out, decoder.pixels, Path("copies.png"))


def test_a_mirrored_copy_is_shown_beside_its_original():
    cache = made_up(6)
    result = check(cache, cache.read(np.array([2]), True), np.arange(5), np.array([5]))
    assert result["sample_nearness"] == pytest.approx(1) and result["held_out_nearness"] < 0.5
    sample, nearest, other = np.array(Image.open("copies.png"))[:198, -66:].reshape(3, 66, 66, 3)
    assert np.array_equal(sample, nearest) and not np.array_equal(sample, other)


@pytest.mark.parametrize("held, kind, probes", [(3, "other training", 40), (10, "held-out", 10)])
def test_a_large_set_is_searched_in_part_with_enough_probes(held, kind, probes, monkeypatch, capsys):
    monkeypatch.setattr(copies, "MOST_VALUES", 50 * 2 * 17 * 24)
    cache, read, rows = made_up(500), Cache.read, set()
    monkeypatch.setattr(Cache, "read", lambda *a: rows.update(a[1]) or read(*a))
    nearest = Mock(wraps=copies.nearest)
    monkeypatch.setattr(copies, "nearest", nearest)
    check(cache, torch.randn(40, 17, 24), np.arange(held, 500), np.arange(held))
    assert len(rows - set(range(held))) == 50 and max(rows) > 480
    assert len(nearest.call_args.args[1]) == 40 + probes
    assert f"for {kind} images" in capsys.readouterr().err
