"""The cache."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import call, contents, interrupt, launch, make_photos, picture, random_vit, write_cache

import decode
import encode
import train
from support import download
from support.cache import Cache
from support.errors import UserError
from support.images import Images


@pytest.mark.slow
def test_rows_hold_each_image_and_its_mirror_with_labels_aligned(tmp_path):
    root = make_photos(tmp_path / "photos", {"a": 3, "c": 3})
    for name in ("a/002.png", "c/000.png"):
        (root / name).write_bytes(b"")
    result = call(encode, "--images", root, "--size", 32, "--batch", 3)
    assert result["classes"] == {"a": 2, "c": 2}
    assert result["skipped"] == [str(root / "a/002.png"), str(root / "c/000.png")]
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


@pytest.mark.slow
def test_killed_and_parallel_encoding_give_the_same_cache(tmp_path):
    flags = "--images", make_photos(tmp_path / "photos", {"a": 200, "b": 100}), "--size", 16, "--out"
    call(encode, *flags, "whole")
    status = interrupt("encode.py", *flags, "killed", at=("os.rename", "features-002.bin", 1))
    assert status == -signal.SIGKILL
    with pytest.raises(UserError, match="half-written"):
        Cache(Path("killed"))
    first = Path("killed/features-000.bin").stat().st_mtime_ns
    call(encode, *flags, "killed")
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


@pytest.mark.slow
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
    assert call(encode, "--images", pipeline / "photos", "--size", 32, "--decoder", decoder)[
        "sheet"
    ].is_file()


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m",
        "vit_small_patch16_dinov3.lvd1689m",
    ],
)
def test_another_vit_is_one_row_and_sees_what_timm_would_show_it(name, monkeypatch):
    monkeypatch.setitem(encode.ENCODERS, "other", name)
    model, weights = random_vit(name)
    size = model.pretrained_cfg["input_size"][1]
    image = picture(0, size, size)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1})
    tokens = model.forward_features(transform(image)[None])  # a fresh final norm has no affine part either
    features = encode.Encoder("other", size, weights)(torch.tensor(np.array(image))[None])
    expected = torch.cat([tokens[:, :1], tokens[:, -((size // 16) ** 2) :]], dim=1)
    torch.testing.assert_close(features, expected, atol=0.01, rtol=0.02)
    assert encode.Encoder("other", 48, weights)(torch.zeros(1, 48, 48, 3).byte()).shape[1] == 10


@pytest.mark.parametrize(
    "name, cause",
    [
        ("vit_base_patch16_siglip_224.v2_webli", "no class token"),
        ("resnet18.a1_in1k", "no class token"),
        ("vit_tiny_r_s16_p8_224.augreg_in21k", "not a plain ViT"),
        ("vit_smal", "no pretrained model"),
    ],
)
def test_an_unsuitable_encoder_is_refused(name, cause, monkeypatch):
    monkeypatch.setitem(encode.ENCODERS, "other", name)
    with pytest.raises(UserError, match=cause):
        encode.Encoder("other", 32)


@pytest.mark.slow
def test_other_encoder_weights_never_pass_for_the_published_ones():
    flags = "--images", make_photos(Path("photos"), {"a": 2}), "--size", 16
    call(encode, *flags)
    published = download.from_hub(f"timm/{encode.ENCODERS['dinov2-s']}", "model.safetensors", "")
    assert call(encode, *flags, "--weights", shutil.copy(published, "copy.safetensors"))["images"] == 2
    other = random_vit(encode.ENCODERS["dinov2-s"])[1]
    with pytest.raises(UserError, match="encoder dinov2-s, not dinov2-s with weights"):
        call(encode, *flags, "--weights", other)
    call(encode, *flags, "--weights", other, "--out", "other")
    call(train, "--model", "nano", "--batch", 2, "--steps", 1)
    for use in (["--out", "out/run"], ["--init-from", "out/run", "--out", "tuned"]):
        with pytest.raises(UserError, match="with weights"):
            call(train, "--cache", "other", *use)


@pytest.mark.slow
def test_a_renamed_project_goes_on_once_encode_has_seen_its_images(monkeypatch):
    make_photos(Path("old/photos"), {"a": 6})
    call(encode, "--images", "old/photos", "--out", "old/cache", "--size", 16)
    written = Path("old/cache/features-000.bin").stat().st_mtime_ns
    monkeypatch.chdir(Path("old").rename("new"))
    call(encode, "--images", "photos", "--size", 16)
    assert call(decode, "--steps", 1, "--width", 32)["held_out"] == 1
    assert Path("cache/features-000.bin").stat().st_mtime_ns == written
