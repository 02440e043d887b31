"""A run folder: what it supplies, what it refuses, and that nothing changes it unasked."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_DECODER, TINY_ENCODER, call, contents, make_photos, write_cache

import decode
import encode
import flow
import nanorit
import train
from support import checkpoint, decoders
from support.batches import Batches
from support.cache import Cache, save_stats
from support.checkpoint import STATE
from support.errors import UserError
from support.monitor import FixedLoss

NANO = "--model", "nano", "--batch", 8


def die():
    raise KeyboardInterrupt


def recorded(run="out/run"):
    return json.loads(Path(run, "run.json").read_text())["training"]


def refused(cause, *flags):
    before = contents(Path("out"))
    with pytest.raises(UserError, match=cause):
        call(train, *flags)
    assert contents(Path("out")) == before


def test_a_run_whose_checkpoint_was_moved_is_not_started_again(cache):
    flags = *NANO, "--steps", 2, "--keep-every", 1
    call(train, *flags)
    Path("out/run", STATE).rename("elsewhere")
    refused("has no checkpoint.safetensors. Put it back", *flags)
    Path("elsewhere").rename(f"out/run/{STATE}")
    assert call(train, "--steps", 3)["step"] == 3


def test_only_the_same_command_starts_a_run_that_never_saved(cache, at_call):
    call(train, *NANO, "--steps", 1, "--out", "source")
    flags = "--init-from", "source", "--batch", 8, "--steps", 3, "--eval-every", 1
    whole = call(train, *flags, "--out", "whole")
    at_call(train, "update", 3, die)
    with pytest.raises(KeyboardInterrupt):
        call(train, *flags, "--save-every", 9)
    refused("never saved.*init_from source, not None", *NANO, "--steps", 3)
    refused("never saved")
    refused("never saved.*lr None, not 0.1", *flags, "--lr", 0.1)
    assert call(train, *flags)["validation_loss"] == whole["validation_loss"]
    assert contents(Path("out/run")).keys() == contents(Path("whole")).keys()


def test_a_restart_keeps_no_decoder_from_the_attempt_that_died(cache, at_call):
    decoders.read(TINY_DECODER, TINY_ENCODER, 64).save(cache / decoders.FILE, TINY_ENCODER)
    at_call(train, "update", 1, die)
    with pytest.raises(KeyboardInterrupt):
        call(train, *NANO, "--steps", 1)
    (cache / decoders.FILE).unlink()
    call(train, *NANO, "--steps", 1)
    assert checkpoint.load("out/run").decoder is None
    assert call(train, "--steps", None)["step"] == 1


def test_the_advice_after_an_early_blow_up_works(cache):
    with pytest.raises(UserError, match="a lower --lr and another --out"):
        call(train, *NANO, "--steps", 3, "--lr", 1e9)
    assert call(train, *NANO, "--steps", 3, "--out", "other")["step"] == 3


def test_a_smoke_test_does_not_shorten_the_real_runs_warm_up(cache):
    call(train, *NANO, "--steps", 5, "--lr", 0.001)
    flags = "--epochs", 800, "--save-every", 6
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train.Monitor, "preview", lambda *_: die())
        call(train, *flags)
    last = json.loads(Path("out/run/metrics.jsonl").read_text().splitlines()[-1])
    assert recorded()["warmup"] == 100 and last["lr"] == pytest.approx(0.001 * 6 / 100)


def test_a_fine_tune_refuses_flags_that_its_source_settles_and_records_the_sources(cache):
    call(
        train, *NANO, "--steps", 1, "--prediction", "v", "--no-cls", "--no-standardize", "--out", "out/source"
    )
    tune = "--init-from", "out/source", "--batch", 8, "--steps"
    for flags in ("--model xl", "--model=xl", "--prediction x", "--cls", "--standardize", "--label-std 1"):
        refused("comes from --init-from", *tune, 1, *flags.split())
    call(train, *tune, 1)
    assert [recorded()[key] for key in ("model", "prediction", "cls", "standardize")] == [
        "nano",
        "v",
        False,
        False,
    ]
    assert call(train, *tune, 2, "--model", "nano", "--no-standardize")["step"] == 2
    refused("model nano, not xl", *tune, 3, "--model", "xl")


@pytest.fixture
def watched(monkeypatch):
    """Train, and tell which images went into updates and which into the validation loss."""
    trained, validated = set(), set()
    choose, measure = Batches.choose, FixedLoss.__call__

    def choosing(batches, step):
        trained.update(batches.cache.hashes[choose(batches, step)])
        return choose(batches, step)

    def measuring(loss, net, rows, draws, as_trained=False):
        validated.update([] if as_trained else loss.batches.cache.hashes[rows])
        return measure(loss, net, rows, 2, as_trained)

    def run(*flags):
        trained.clear()
        validated.clear()
        call(train, "--batch", 50, "--epochs", 1, *flags)
        return set(trained), set(validated)

    monkeypatch.setattr(Batches, "choose", choosing)
    monkeypatch.setattr(FixedLoss, "__call__", measuring)
    return run


def growing_cache(name, count):
    """A larger one holds the images of a smaller one, with the new ones among them."""
    features = torch.randn(300, 1, 17, 24, generator=torch.Generator().manual_seed(0))
    kept = np.sort(np.random.default_rng(0).permutation(300)[:count])
    return Cache(write_cache(Path(name), features[kept], torch.from_numpy(kept // 150), ["a", "b"]))


@pytest.mark.parametrize("source", ["run", "snapshot", "saved", "run without a split file"])
def test_adding_photos_validates_only_on_images_that_no_ancestor_trained_on(watched, source):
    growing_cache("first", 100)
    seen, held = watched("--model", "nano", "--cache", "first", "--keep-every", 2, "--out", "a")
    nanorit.load("a").save("saved")
    if source == "run without a split file":
        Path("a/split.safetensors").unlink()
    else:
        shutil.rmtree("first")
    start = {"snapshot": "a/snapshots/0000002", "saved": "saved"}.get(source, "a")
    for name, count in (("b", 130), ("c", 200)):
        cache = growing_cache(f"cache-{name}", count)
        trained, validated = watched("--init-from", start, "--cache", cache.folder, "--out", name)
        seen |= trained
        assert held < validated and not validated & seen and trained | validated == set(cache.hashes)
        start, held = name, validated
    assert watched("--out", "c", "--epochs", 3) == (trained, validated)


def test_runs_that_stored_no_split_are_traced_through_their_caches(watched):
    growing_cache("first", 100)
    seen, _ = watched("--model", "nano", "--cache", "first", "--out", "a")
    watched("--init-from", "a", "--cache", growing_cache("second", 130).folder, "--out", "b")
    for run in "ab":
        Path(run, "split.safetensors").unlink()
    _, validated = watched("--init-from", "b", "--cache", "second", "--out", "c")
    assert validated and not validated & seen
    edited = Cache(shutil.copytree("second", Path("edited")))
    save_stats(edited.folder, flow.Stats(edited.stats.mean + 0.1, edited.stats.var))
    with pytest.raises(UserError, match="other features"):
        call(train, "--out", "b", "--cache", "edited", "--steps", 9)


def test_too_few_new_photos_give_no_validation_loss(watched):
    watched("--model", "nano", "--cache", growing_cache("first", 36).folder, "--out", "a")
    trained, validated = watched("--init-from", "a", "--cache", growing_cache("second", 44).folder)
    assert len(trained) == 44 and not validated


def test_a_fine_tune_leaves_out_the_images_that_compare_judges_by(watched):
    cache = growing_cache("cache", 100)
    seen, _ = watched("--model", "nano", "--out", "source")
    _, reference = watched("--model", "nano", "--held-out", 20, "--out", "baseline")
    trained, validated = watched("--init-from", "source", "--held-out", 20)
    assert len(reference) == 20 and not reference & trained and not validated & seen
    assert len(trained) >= len(cache) - 30


@pytest.mark.slow
@pytest.mark.parametrize("has_split", [True, False])
def test_a_run_resumes_on_the_same_features_encoded_again_and_on_no_others(has_split, monkeypatch):
    flags = "--images", make_photos(Path("photos"), {"a": 6}), "--size", 32
    call(encode, *flags)
    call(train, *NANO, "--steps", 1)
    if not has_split:
        Path("out/run/split.safetensors").unlink()
    Path("cache").rename("first")
    with monkeypatch.context() as patch:  # a slight edit of encode.py
        interpolate = encode.F.interpolate
        patch.setattr(encode.F, "interpolate", lambda *a, **k: interpolate(*a, **k | {"antialias": True}))
        call(encode, *flags)
    refused("other features than cache", "--steps", 2)
    call(decode, "--steps", 1, "--width", 32)
    assert checkpoint.load("out/run").decoder is None
    shutil.rmtree("cache")
    call(encode, *flags, "--batch", 1)
    assert call(train, "--steps", 2)["step"] == 2
