import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import call, contents, launch, make_photos
from PIL import Image
from scipy.spatial.distance import cdist

import geometry
from encode import Encoder
from support.errors import UserError
from support.images import Images


def torus(dimension, count, rng):
    """A flat manifold without a boundary, turned at random in 50 dimensions."""
    angles = rng.uniform(0, 2 * np.pi, (count, dimension))
    return (
        np.hstack([np.cos(angles), np.sin(angles)]) @ np.linalg.qr(rng.normal(size=(50, 2 * dimension)))[0].T
    )


@pytest.mark.parametrize("subsample", [5000, 800])
@pytest.mark.parametrize("dimension", [1, 2, 5])
def test_twonn_finds_a_known_dimension_despite_duplicates(dimension, subsample, monkeypatch):
    monkeypatch.setattr(geometry, "TWONN_POINTS", subsample)
    x = torus(dimension, 1500, np.random.default_rng(0)).astype(np.float32)
    result = geometry.measure(np.vstack([x, x[:100], x[:50]]), components=2)
    assert result["twonn"] == pytest.approx(dimension, rel=0.1)
    assert 0 < result["twonn_std"] < 0.1 * dimension
    assert 150 <= result["duplicates"] <= (150 if dimension > 1 else 165)


def test_every_statistic_against_dense_computation():
    rng = np.random.default_rng(0)
    x = 3 + rng.laplace(size=(80, 5000)) + rng.normal(size=(80, 4)) @ rng.normal(size=(4, 5000))
    x[:, :10] = 0.1
    result = geometry.measure(x, components=20)
    spectrum = np.linalg.svd(x - x.mean(0), compute_uv=False)[:20] ** 2 / 79
    kurtosis, near = np.abs(scipy.stats.kurtosis(x[:, 10:])), np.sort(cdist(x, x))
    expected = {
        "twonn": 80 / np.log(near[:, 2] / near[:, 1]).sum(),
        "effective_rank": np.prod((spectrum / spectrum.sum()) ** -(spectrum / spectrum.sum())),
        "condition": np.linalg.cond(0.01 * np.eye(20) + 0.81 * np.diag(spectrum)),
        "mean_abs_kurtosis": kurtosis.mean(),
        "median_abs_kurtosis": np.median(kurtosis),
        "percent_below_half": 100 * np.mean(kurtosis < 0.5),
        "percent_below_one": 100 * np.mean(kurtosis < 1),
        "constant_coordinates": 10,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_duplicates_do_not_count_towards_the_minimum():
    with pytest.raises(UserError, match="at least 9 distinct images, not 5"):
        geometry.measure(np.tile(np.random.default_rng(0).normal(size=(5, 20)), (4, 1)), components=8)


def test_the_script_measures_each_space_and_interpolates(pipeline, capsys):
    flags = "--size", 32, "--components", 8, "--pairs", 2, "--decoder", pipeline / "cache/decoder.safetensors"
    result = call(
        geometry, "--images", pipeline / "photos", "--spaces", "pixel", "sd-vae", "dinov2-s", *flags
    )
    pixels = Images(pipeline / "photos").read(range(24), 32)[1]
    from diffusers import AutoencoderKL, image_processor  # slow to import

    vae = AutoencoderKL.from_pretrained(
        "stabilityai/sd-vae-ft-mse", local_files_only=True, low_cpu_mem_usage=False
    )
    prepared = image_processor.VaeImageProcessor().preprocess(list(map(Image.fromarray, pixels.numpy())))
    spaces = {
        "pixel": pixels / 127.5 - 1,
        "sd-vae": 0.18215 * vae.encode(prepared).latent_dist.mode().detach(),
        "dinov2-s": Encoder("dinov2-s", 32)(pixels)[:, 1:],
    }
    for space, x in spaces.items():
        expected = geometry.measure(x.flatten(1).numpy(), 8)
        assert result[space]["condition"] == pytest.approx(expected["condition"], rel=1e-3)
    assert "pixel, paper" in capsys.readouterr().out
    assert all(Path(f"out/geometry/figure{n}.png").is_file() for n in (1, 2, 3))
    curves = json.loads(Path("out/geometry/geometry.json").read_text())["interpolation"]["curves"]
    assert len(curves["cosine"]) == 11
    fair, features = curves["decoded_pixel_mse"], curves["feature_mse"]
    assert (
        fair[::10] == pytest.approx(features[::10], rel=1e-3) and fair[5] != features[5]
    )  # equal at the ends
    assert (
        result["interpolation"]["pixel_mse"] > result["interpolation"]["feature_mse"]
    )  # a barely fitted decoder


@pytest.mark.slow
def test_a_measurement_is_never_overwritten_and_has_one_writer():
    flags = (
        "--images",
        make_photos(Path("photos"), {"a": 5}),
        "--size",
        16,
        "--spaces",
        "pixel",
        "--components",
    )
    call(geometry, *flags, 2)
    before = contents(Path("out"))
    with pytest.raises(UserError, match="another --out"):
        call(geometry, *flags, 3)
    done = launch("geometry.py", *flags, 3, "--out", "out/other", processes=2, check=False)
    assert "without torchrun" in done.stderr and contents(Path("out")) == before
