"""`import nanorit`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import OFFICIAL, ROOT, TINY, TINY_DECODER, TINY_STATS, call, contents
from PIL import Image

import nanorit
import sample
import train
from support import files
from support.cache import Cache
from support.checkpoint import STATE

STORED = ROOT / "tests/stored"


@pytest.fixture
def tiny():
    return nanorit.load(TINY, decoder=TINY_DECODER, stats=str(TINY_STATS))


def written(result):
    paths = sorted(result["out"].glob("images/*/*.png"), key=lambda path: path.name)
    return np.stack([Image.open(path) for path in paths])


@pytest.mark.parametrize("solver", ["heun", "geork2"])
def test_it_draws_the_scripts_pictures(tiny, solver):
    flags = "--classes", 4, 9, "--num", 5, "--steps", 3, "--seed", 7, "--batch", 2, "--solver", solver
    pictures = tiny.sample(["4", 9], num=5, steps=3, seed=7, batch=2, solver=solver)
    assert np.array_equal(np.stack(pictures), written(call(sample, *OFFICIAL, *flags)))


def test_one_class_needs_no_list():
    rit = nanorit.load(STORED / "run")
    assert rit.sample("birch", num=1) == rit.sample(1, num=1) != rit.sample(["ash"], num=1)


def test_a_notebooks_values_are_taken(tiny, monkeypatch, tmp_path):
    expected = tiny.sample([1, 2], num=2, steps=2, guidance=2.5)
    assert tiny.sample(torch.tensor([1, 2]), num=np.int64(2), steps=2, guidance=np.float32(2.5)) == expected
    assert tiny.decode(np.ones((1, 17, 24))) == tiny.decode(torch.ones(1, 17, 24))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    tiny.save("~/run")
    assert (tmp_path / "home/run").is_dir() and nanorit.load("~/run").classes == tiny.classes


def test_it_encodes_what_the_cache_holds(pipeline):
    rit, cache = nanorit.load(pipeline / "run"), Cache(pipeline / "cache")
    first, second = sorted((pipeline / "photos").glob("*/*.png"))[:2]
    with Image.open(second) as image:
        x = rit.encode([str(first), image], batch=1)
        assert image.getpixel((0, 0))  # the caller's picture is still open
    torch.testing.assert_close(
        rit.loaded.stats.restore(x), cache.read(np.arange(2)).float(), atol=0.01, rtol=0
    )
    assert torch.equal(rit.encode(first), x[:1])


@pytest.mark.parametrize("solver", [*sample.SOLVERS, "geork2"])
def test_a_variation_goes_from_a_fresh_sample_to_the_picture_itself(pipeline, solver):
    rit, photo = nanorit.load(STORED / "run"), pipeline / "photos/cats/000.png"
    settings = {"num": 2, "steps": 6, "solver": solver, "bf16": False}
    assert rit.vary(photo, "ash", t=0, **settings) == rit.sample("ash", **settings)
    itself = np.array(rit.decode(rit.encode(photo))[0], float)
    gaps = [
        np.abs(np.stack(rit.vary(photo, "ash", t, **settings)) - itself).mean() for t in (0, 0.99, 0.9999)
    ]
    assert gaps[0] > gaps[1] > gaps[2] and gaps[2] < 0.5


@pytest.mark.parametrize("solver", [*sample.SOLVERS, "geork2"])
def test_a_mask_keeps_the_features_outside_it(tiny, monkeypatch, solver):
    known = torch.randn(1, 17, 24, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(tiny, "encode", lambda _: known)
    monkeypatch.setattr(tiny, "decode", lambda x, batch: list(x))
    mask = np.zeros((80, 120), bool)  # the crop is columns 20 to 100, in patches of 20
    mask[25:35, 60:81] = True
    mask[:, :20] = True
    picture = Image.new("RGB", (120, 80))
    soft = Image.fromarray(np.where(mask, 250, 5).astype(np.uint8))
    painted = Image.new("RGBA", picture.size, "white")
    painted.putalpha(Image.fromarray(mask))
    for form in (mask, torch.tensor(mask) * torch.arange(120), Image.fromarray(mask), soft, painted):
        (x,) = tiny.vary(picture, 1, mask=form, num=1, steps=4, solver=solver, bf16=False)
        assert ((x - known[0]).abs().amax(dim=1) > 1e-4).nonzero().flatten().tolist() == [0, 1 + 6, 1 + 7]
    for form, cause in ((mask.T, r"shape, \(80, 120\)"), (mask & False, "nowhere"), ("mask.png", "an array")):
        with pytest.raises(nanorit.UserError, match=cause):
            tiny.vary(picture, mask=form)


def test_features_come_out_and_noise_goes_in(tiny):
    x = tiny.features([1, 2], num=3, steps=2, batch=2)
    assert tiny.decode(x, batch=2) == tiny.sample([1, 2], num=3, steps=2, batch=2)
    noise = torch.randn(3, *tiny.shape, generator=torch.Generator().manual_seed(0))
    one_step = tiny.features([1, 2], noise.numpy(), steps=1, guidance=1, batch=2, bf16=False)
    expected = tiny.model(noise, torch.zeros(3), torch.tensor([1, 2, 1]))
    torch.testing.assert_close(one_step, expected, atol=1e-5, rtol=1e-5)


def test_guidance_0_ignores_the_class(tiny):
    noise = torch.randn(1, *tiny.shape, generator=torch.Generator().manual_seed(0))
    first, second = (tiny.features(y, noise, steps=4, guidance=0, bf16=False) for y in (1, 2))
    assert first.equal(second) and not first.equal(tiny.features(1, noise, steps=4, bf16=False))


def test_a_grid_is_filled_row_by_row():
    sheet = nanorit.grid((Image.new("L", (4, 3), level) for level in (0, 50, 100)), columns=2)
    assert np.array(sheet)[::3, ::4, 0].tolist() == [[0, 50], [100, 255]] and sheet.size == (8, 6)


def test_a_later_start_keeps_the_rest_of_the_grid():
    assert sample.time_grid("uniform", 4, 1, start=0.3) == [0.3, 0.5, 0.75, 1]
    assert sample.time_grid("uniform", 4, 1, start=0.499) == [0.499, 0.75, 1]  # never a tiny first step
    assert sample.time_grid("uniform", 4, 1, start=0.99) == [0.99, 1]


def test_a_saved_run_is_small_samples_alike_and_fine_tunes():
    shutil.copytree(STORED / "cache", "cache")
    nanorit.load(STORED / "run").save("small")
    assert Path("small", STATE).stat().st_size < 0.21 * (STORED / "run" / STATE).stat().st_size
    ours, theirs = (written(call(sample, "--ckpt", run, "--steps", 3)) for run in ("small", STORED / "run"))
    assert np.array_equal(ours, theirs)
    flags = "--batch", 4, "--steps", 2, "--init-from"
    assert (
        call(train, *flags, "small")["loss"] == call(train, *flags, STORED / "run", "--out", "other")["loss"]
    )

    before = contents(Path("small"))
    for refused, cause in (
        (lambda: call(train, "--out", "small"), "--init-from"),
        (lambda: nanorit.load("small", weights="raw"), "only ema"),
        (lambda: nanorit.load("out/run").save("small"), "exists"),
    ):
        with pytest.raises(nanorit.UserError, match=cause):
            refused()
    assert contents(Path("small")) == before


def test_a_save_that_failed_can_be_tried_again(tiny, monkeypatch):
    save_file = files.save_file

    def full_disk(tensors, path, metadata):
        if path.name == STATE:
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(nanorit.UserError, match="No space left"):
        patch.setattr(files, "save_file", full_disk)
        tiny.save("run")
    tiny.save("run")
    assert sorted(contents(Path("run"))) == [STATE, "decoder.safetensors", "run.json", "stats.safetensors"]


def test_an_official_checkpoint_saves_as_a_whole_run(tiny):
    tiny.save("run")
    assert nanorit.load("run").sample(num=2, steps=2) == tiny.sample(num=2, steps=2)


@pytest.mark.parametrize(
    "use, cause",
    [
        (lambda rit: rit.sample("cow"), "unknown class"),
        (lambda rit: rit.sample(steps=0), "steps must be"),
        (lambda rit: rit.sample(steps=2.5), "whole number"),
        (lambda rit: rit.sample(cfg=2), "Choose from.*guidance"),
        (lambda rit: rit.encode([np.zeros((8, 8, 3))]), "PIL image or a path"),
        (lambda rit: nanorit.load(STORED), "Try .*run"),
        (lambda rit: rit.vary("any.png", t=1), "below 1"),
        (lambda rit: rit.encode("nowhere.png"), "does not exist"),
        (lambda rit: rit.encode([TINY]), "cannot read"),
        (lambda rit: rit.encode([]), "no pictures"),
        (lambda rit: rit.decode(torch.zeros(17, 24)), r"shape \(B, 17, 24\)"),
        (lambda rit: rit.sample(noise=torch.zeros(2, 17, 24), num=3), "num is its length"),
        (lambda rit: rit.sample(noise=torch.full((1, 17, 24), torch.nan)), "noise must be finite"),
        (lambda rit: rit.sample(interval=(0,)), "two times"),
        (lambda rit: nanorit.grid([]), "list of PIL"),
        (lambda rit: nanorit.load(TINY, weights="best"), "not one of"),
    ],
)
def test_bad_input_names_its_cause(tiny, use, cause):
    with pytest.raises(nanorit.UserError, match=cause):
        use(tiny)
