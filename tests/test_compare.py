import json
import shutil
import subprocess
import time
from pathlib import Path

import ablations
import compare
import numpy as np
import pytest
import scipy
import torch
import trials
from helpers import call, command, commit_checkout, git, make_photos
from safetensors.torch import load_file

import decode
import encode
import train
from support import batches, pretrained
from support.cache import Cache, pixel_hashes
from support.errors import UserError

RECIPE = "--recipe=--model nano --batch 32"


@pytest.fixture
def tiny(pipeline):
    judge = "--features", "resnet18.a1_in1k"
    return "--cache", pipeline / "cache", RECIPE, "--sampling=--steps 1", "--num", 3, "--steps", 2, *judge


@pytest.fixture
def launched(monkeypatch):
    """The script of each job that ran. On this clock, a step takes a millisecond an image."""
    calls, collect, result = [], trials.collect, trials.Trial.result
    monkeypatch.setattr(
        trials, "collect", lambda job, *a, **k: calls.append(job.script.stem) or collect(job, *a, **k)
    )
    monkeypatch.setattr(
        trials.Trial, "result", lambda t: result(t) | {"step_seconds": int(t.flag("--batch")) / 1000}
    )
    return calls


def flags_of(run):
    return json.loads((run / "run.json").read_text())["training"]


@pytest.mark.parametrize(
    "baseline, variant, test",
    [
        ([300, 340, 280, 310], [270, 322, 240, 290], scipy.stats.ttest_rel),  # the seeds' luck is shared
        ([211.6, 210.5, 226.6], [198.4, 191.4, 195.3], scipy.stats.ttest_ind),  # pairs alone could not tell
    ],
)
def test_the_uncertainty_is_the_narrower_of_students_intervals(baseline, variant, test):
    interval = test(variant, baseline).confidence_interval(0.97)
    result = compare.verdict(baseline, variant)
    assert result["change"] - result["uncertainty"] == pytest.approx(interval.low)
    assert result["change"] + result["uncertainty"] == pytest.approx(interval.high)
    assert (result["verdict"], compare.verdict(variant, baseline)["verdict"]) == ("better", "worse")


def test_noise_seldom_gets_a_verdict():
    draws = np.random.default_rng(0).normal(300, 10, (1000, 2, 4))
    assert np.mean([compare.verdict(*pair)["verdict"] != "within noise" for pair in draws]) < 0.06
    assert compare.verdict([300, 340, 280], [299, 339, 279])["verdict"] == "within noise"
    assert compare.verdict([300], [100])["verdict"] == "within noise"


def test_an_edit_is_judged_against_a_revision_and_never_by_an_old_result(tiny, monkeypatch):
    root = commit_checkout(Path("fork").absolute())
    for owner in ("support.run", "trials"):
        monkeypatch.setattr(f"{owner}.ROOT", root)
    flow = (root / "flow.py").read_text()
    (root / "flow.py").write_text(flow.replace("error.square()", "0.5 * error.square()"))
    flags = *tiny, "--against", "HEAD", "--seeds", 1
    first = call(compare, *flags)
    results = first["baseline"], first["variants"]["working tree"]
    whole, half = (json.loads(result["runs"][0].with_suffix(".json").read_text()) for result in results)
    assert half["loss"] == pytest.approx(whole["loss"] / 2, rel=0.01)
    assert half["validation_loss"] == pytest.approx(whole["validation_loss"], rel=0.01)
    assert results[0]["seconds"] > 0

    launches, collect = [], trials.collect
    monkeypatch.setattr(trials, "collect", lambda *a, **k: launches.append(a) or collect(*a, **k))
    assert call(compare, *flags) == first and not launches
    (root / "flow.py").write_text("raise ValueError('half an idea')")
    with pytest.raises(UserError, match="working tree: train.py failed: ValueError: half an idea"):
        call(compare, *flags)
    assert len(launches) == 1

    (root / "flow.py").write_text(flow)
    (root / "decode.py").write_text("")
    with pytest.raises(UserError, match="decode.py would not"):
        call(compare, *flags)


def test_seeds_are_paired_and_time_can_be_equal(tiny, launched, monkeypatch):
    monkeypatch.setattr(compare, "PROBE_STEPS", 3)
    variants = "$x^$ |<b>\ny=--batch 16 --seed 10", "euler=| --solver euler"
    result = call(
        compare, *tiny, "--seeds", 2, "--equal", "time", "--variants", variants[0], "--variants", variants[1]
    )
    small, euler = result["variants"].values()
    assert (result["baseline"]["steps"], small["steps"]) == (2, 4)
    assert [flags_of(run)["seed"] for run in result["baseline"]["runs"] + small["runs"]] == [0, 1, 10, 11]
    assert euler["runs"] == result["baseline"]["runs"] and launched.count("sample") == 6
    assert (
        Path("out/compare/compare.md")
        .read_text("utf-8")
        .splitlines()[3]
        .startswith(r"| \$x^\$ \|\<b\> y | 4 |")
    )
    assert Path("out/compare/curves.png").is_file() and Path("out/compare/grids.png").is_file()


def test_no_score_outlives_its_judge_and_a_change_that_does_nothing_is_named(tiny, launched, monkeypatch):
    before = call(compare, *tiny, "--seeds", 1, "--variants", "idle=")["baseline"]["distances"][0]
    net = pretrained.pooled("resnet18.a1_in1k", None, torch.device("cpu"))
    monkeypatch.setattr(pretrained, "pooled", lambda *a: lambda x: {"pool": 2 * net(x)["pool"]})
    after = call(compare, *tiny, "--seeds", 1, "--variants", "idle=")
    assert after["baseline"]["distances"][0] == pytest.approx(4 * before, rel=1e-3)
    assert after["variants"]["idle"]["identical"] and "did not act" in Path(
        "out/compare/compare.md"
    ).read_text("utf-8")


def test_a_refit_during_or_between_comparisons_favours_no_run(tiny, pipeline, at_call):
    shutil.copytree(pipeline / "cache", "cache")
    flags = *tiny, "--cache", "cache", "--seeds", 1, "--jobs", 1, "--variants"
    at_call(trials, "is_done", 3, lambda: call(decode, "--steps", 1, "--width", 32, "--overwrite"))
    during = call(compare, *flags, "same=--save-every 9")
    after = call(compare, *flags, "again=--save-every 8")
    assert during["variants"]["same"]["identical"] and after["variants"]["again"]["identical"]
    assert during["baseline"]["distances"] != after["baseline"]["distances"]


def test_a_variant_that_diverges_is_worse(tiny, monkeypatch):
    flags = *tiny, "--seeds", 1, "--variants", "wild=--lr 1e9"
    monkeypatch.setattr(compare, "PROBE_STEPS", 3)
    expected = {"wild": {"verdict": "worse", "diverged": True}}
    for equal in ("steps", "time"):
        assert call(compare, *flags, "--equal", equal)["variants"] == expected
    with pytest.raises(UserError, match="baseline: train.py failed.*lower --lr"):  # nothing to compare with
        call(compare, *flags, f"{RECIPE} --lr 1e9")


def test_equal_time_is_refused_against_code_that_reports_no_time(tiny, monkeypatch):
    root = commit_checkout(Path("fork").absolute())
    monitor = root / "support/monitor.py"
    monitor.write_text(monitor.read_text().replace("step_seconds", "something_else"))
    git("-C", root, "commit", "--no-gpg-sign", "-am", "no time")
    monkeypatch.setattr(trials, "ROOT", root)
    monkeypatch.setattr(compare, "PROBE_STEPS", 3)
    with pytest.raises(UserError, match="baseline: its train.py reports no step_seconds"):
        call(compare, *tiny, "--against", "HEAD", "--equal", "time")


def test_sigterm_stops_the_trainers_and_an_edit_at_import_stays_out_of_the_baseline(tiny):
    root = commit_checkout(Path("fork").absolute())
    with (root / "model.py").open("a") as source:
        source.write("nn.RMSNorm = nn.LayerNorm\n")
    line = command(
        root / "experiments/compare.py", *tiny, "--steps", 10**6, "--seeds", 1, "--against", "HEAD"
    )
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as job:
        deadline = time.monotonic() + 200
        while len(list(Path("out").glob("compare/runs/*/metrics.jsonl"))) < 2:
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        job.terminate()
        assert job.wait(60) == 143
    assert not list(Path("out").glob("compare/runs/*/.lock"))
    saved = [load_file(path) for path in Path("out").glob("compare/runs/*/checkpoint.safetensors")]
    assert sorted("ema.norm.bias" in weights for weights in saved) == [False, True]


@pytest.mark.slow
def test_the_reference_is_what_training_leaves_out(monkeypatch):
    photos = make_photos(Path("photos"), {"a": 12, "b": 12})
    (photos / "a/000.png").write_bytes(b"damaged")  # so that rows and images are numbered differently
    call(encode, "--images", photos, "--size", 16, "--no-flip")
    cache, seen, choose = Cache(Path("cache")), set(), batches.Batches.choose
    monkeypatch.setattr(batches.Batches, "choose", lambda *a: seen.update(choose(*a)) or choose(*a))
    call(train, "--model", "nano", "--batch", 23, "--steps", 2, "--held-out", 6)
    reference = pixel_hashes(compare.held_out_pixels(cache, 6))
    assert len(reference) == 6 and set(reference) == set(np.delete(cache.hashes, list(seen)))
    shutil.rmtree(photos / "a")
    with pytest.raises(UserError, match="has changed since"):
        compare.held_out_pixels(cache, 6)


def test_every_ablation_runs(tiny, launched):
    variants = call(ablations, *tiny, "--seeds", 1)["variants"]
    assert len(variants) == len(ablations.ABLATIONS) == launched.count("train")  # one shares the baseline's
    assert variants["v-prediction"]["change"] != 0


def test_bad_input_is_refused_before_training(tiny, pipeline):
    shutil.copytree(pipeline / "cache", "bare", ignore=shutil.ignore_patterns("decoder.*", "*.png"))
    one = "--variants", "a="
    for cause, flags in {
        "give --against": (),
        "NAME=FLAGS": ("--variants", "muon"),
        "is taken": ("--variants", "baseline=--decay"),
        "cannot read the flags": ("--variants", "a=--init-from 'x"),
        "unknown model": ("--variants", "a=--model tiny"),
        "is not one of": ("--variants", "a=| --solver magic"),
        "set it with --num": ("--variants", "a=| --num 9"),
        "Fit it with decode.py": ("--variants", "a=--cache bare"),
        "found no images": (*one, "--reference", "bare"),
        "a loss uses dinov2-s": (*one, "--features", "dinov2-s"),
        "--against no-such-commit": ("--against", "no-such-commit"),
    }.items():
        with pytest.raises(UserError, match=cause):
            call(compare, *tiny, *flags)
    assert not Path("out").exists()
