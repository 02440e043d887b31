"""The cache."""

import shutil
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import call, command, contents, launch, make_photos, picture, write_cache

import encode
from data import Cache
from images import Images
from runtime import UserError


def test_rows_hold_each_image_and_its_mirror_with_labels_aligned(tmp_path):
    root = make_photos(tmp_path / "photos", {"a": 2, "broken": 1, "c": 3})
    for name in ("broken/000.png", "c/000.png"):
        (root / name).write_bytes(b"")
    result = call(encode, "--images", root, "--size", 32, "--batch", 3)
    assert result["classes"] == {"a": 2, "c": 2}
    assert result["skipped"] == [str(root / "broken/000.png"), str(root / "c/000.png")]
    cache, encoder, rows = Cache(Path("cache")), encode.Encoder("dinov2-s", 32), np.arange(4)
    pixels = Images(root).read([0, 1, 4, 5], 32)[1]
    assert cache.labels.tolist() == [0, 0, 1, 1]
    torch.testing.assert_close(cache.read(rows).float(), encoder(pixels), atol=0.01, rtol=0)
    torch.testing.assert_close(cache.read(rows, True).float(), encoder(pixels.flip(2)), atol=0.01, rtol=0)
    assert (cache.read(rows, True)[:, 1:] - cache.read(rows)[:, [2, 1, 4, 3]]).abs().mean() > 0.1


@pytest.mark.parametrize("count", [1, 150])
def test_statistics_are_exact_and_finite(tmp_path, count):
    features = (50 + torch.randn(count, 1, 17, 24, generator=torch.Generator().manual_seed(0))).half()
    features[..., 0] = 3.3
    cache = Cache(write_cache(tmp_path / "cache", features, torch.zeros(count).long(), ["a"]))
    exact = features[:, 0].double().numpy()
    np.testing.assert_allclose(cache.stats.mean, exact.mean(0), rtol=1e-7)
    np.testing.assert_allclose(cache.stats.var, exact.var(0), rtol=1e-6, atol=1e-12)
    order = np.random.default_rng(0).permutation(count)
    assert torch.equal(cache.read(order), features[order, 0])
    assert cache.stats.standardize(cache.read(order)).isfinite().all()


def test_killed_and_parallel_encoding_give_the_same_cache(tmp_path):
    flags = "--images", make_photos(tmp_path / "photos", {"a": 200, "b": 100}), "--size", 16, "--out"
    launch("encode.py", *flags, "whole")
    job = subprocess.Popen(command("encode.py", *flags, "killed"), stderr=subprocess.DEVNULL)
    while not Path("killed/features-001.bin").exists() and job.poll() is None:
        time.sleep(0.005)
    job.kill()
    assert job.wait() == -signal.SIGKILL
    with pytest.raises(UserError, match="half-written"):
        Cache(Path("killed"))
    first = Path("killed/features-000.bin").stat().st_mtime_ns
    launch("encode.py", *flags, "killed")
    assert contents(Path("killed")) == contents(Path("whole"))
    assert Path("killed/features-000.bin").stat().st_mtime_ns == first

    launch("encode.py", *flags, "parallel", "--batch", 7, processes=2)
    whole, parallel = Cache(Path("whole")), Cache(Path("parallel"))
    assert parallel.info == whole.info
    torch.testing.assert_close(parallel.read(np.arange(300)), whole.read(np.arange(300)), atol=0.01, rtol=0)
    torch.testing.assert_close(vars(parallel.stats), vars(whole.stats), atol=1e-4, rtol=0)


def test_a_cache_that_would_not_fit_is_refused_at_once(pipeline, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=24 * 2 * 5 * 384 * 2 - 1))
    with pytest.raises(UserError, match="GB free"):
        call(encode, "--images", pipeline / "photos", "--size", 32)
    assert not Path("cache").exists()
    assert call(encode, "--images", pipeline / "photos", "--size", 32, "--no-flip")["images"] == 24


def test_a_cache_is_never_overwritten(tmp_path):
    root = make_photos(tmp_path / "photos", {"a": 2})
    call(encode, "--images", root, "--size", 16)
    before = contents(tmp_path / "cache")
    with pytest.raises(UserError, match="size 16, not 32"):
        call(encode, "--images", root, "--size", 32)
    with pytest.raises(UserError, match="holds other files"):
        call(encode, "--images", root, "--size", 16, "--out", root)
    picture(9).save(root / "a/001.png")
    with pytest.raises(UserError, match="have changed"):
        call(encode, "--images", root, "--size", 16)
    assert contents(tmp_path / "cache") == before


def test_a_sheet_is_drawn_when_a_decoder_exists(pipeline):
    decoder = pipeline / "cache/decoder.safetensors"
    assert call(encode, "--images", pipeline / "photos", "--size", 32, "--decoder", decoder)["sheet"].is_file()
