from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, make_photos, picture, write_cache
from PIL import Image

import encode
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


def test_a_mirrored_copy_is_shown_beside_its_photo_even_after_a_skipped_file(pipeline, capsys):
    photos = make_photos(Path("photos"), {"a": 6})
    (photos / "a/000.png").write_bytes(b"damaged")
    picture(7, 32, 32).save(photos / "a/003.png")
    call(encode, "--images", photos, "--size", 32)
    cache, decoder = Cache(Path("cache")), decoders.read(pipeline / "cache" / decoders.FILE, "dinov2-s", 32)
    arguments = (
        cache,
        cache.read(np.array([2]), True),
        np.arange(5),
        np.array([], int),
        decoder.pixels,
        Path("copies.png"),
    )
    result = copies.check(*arguments)
    assert result["sample_nearness"] == pytest.approx(1) and result["held_out_nearness"] < 0.9
    shown = np.array(Image.open("copies.png"))[34:66, -34:-2]
    assert np.array_equal(shown, np.array(picture(7, 32, 32))[:, ::-1])
    photos.rename("moved")
    assert copies.check(*arguments) == result and "shows decoded images" in capsys.readouterr().err
