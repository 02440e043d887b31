"""Kills, signals and failures in the middle of a job lose nothing."""

import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import OFFICIAL, TINY_DECODER, call, contents, interrupt, launch

import decode
import sample
import train
from model import RiT
from support import checkpoint
from support.checkpoint import STATE
from support.decoders import Decoder
from support.errors import UserError

NANO = "--model", "nano", "--batch", 4


class Closed(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


@pytest.fixture(autouse=True)
def signals_not_ignored():
    """As they are in a job that a script started in the background. An unhandled one fails the test."""
    numbers = signal.SIGINT, signal.SIGHUP, signal.SIGTERM
    before = [
        signal.signal(number, lambda *_: pytest.fail("the job did not handle it")) for number in numbers
    ]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def die():
    raise KeyboardInterrupt


def same_training(run, other):
    return Path(run, STATE).read_bytes() == Path(other, STATE).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_a_signal_saves_even_with_the_terminal_gone(cache, at_call, monkeypatch, number):
    call(train, *NANO, "--steps", 5, "--out", "whole")

    def hang_up():
        monkeypatch.setattr(sys, "stderr", Closed())
        os.kill(os.getpid(), number)

    at_call(train, "update", 3, hang_up)
    with pytest.raises(SystemExit, match=str(128 + number)):
        call(train, *NANO, "--steps", 5)
    assert checkpoint.load("out/run").step == 3
    call(train)
    assert same_training("out/run", "whole")


def test_under_nohup_a_closed_terminal_does_not_stop_the_run(cache, at_call):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_call(train, "update", 1, lambda: os.kill(os.getpid(), signal.SIGHUP))
    assert call(train, *NANO, "--steps", 2)["step"] == 2


def test_a_run_is_saved_by_the_clock(cache, at_call):
    call(train, *NANO, "--steps", 5, "--out", "whole")
    at_call(train, "update", 4, die)
    with pytest.raises(KeyboardInterrupt):
        call(train, *NANO, "--steps", 5, "--save-minutes", 1e-9)
    assert checkpoint.load("out/run").step == 3
    call(train)
    assert same_training("out/run", "whole")


def test_ctrl_c_saves_a_decoders_fit(pipeline, at_call):
    shutil.copytree(pipeline / "cache", "cache", ignore=shutil.ignore_patterns("decoder.*"))
    calls = at_call(decode.Fit, "update", 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        call(decode, "--steps", 4, "--width", 32)
    fitted = call(decode, "--steps", 4, "--width", 32)["decoder"]
    assert len(calls) == 4 and fitted.read_bytes() == (pipeline / fitted).read_bytes()


@pytest.mark.parametrize("steps, lr", [(11, 30), (20, 1)])  # after one step, no training loss shows it
def test_a_finite_blow_up_spares_the_weights_and_the_recipe(cache, steps, lr):
    call(train, *NANO, "--steps", 10)
    before = contents(Path("out/run"))
    with pytest.raises(UserError, match="blew up"):
        call(train, *NANO, "--steps", steps, "--lr", lr)
    assert all(Path("out/run", name).read_bytes() == before[name] for name in (STATE, "run.json"))
    resumed = call(train, *NANO, "--steps", 12)
    assert resumed["lr"] == pytest.approx(8e-4)
    assert [json.loads(line)["step"] for line in Path("out/run/metrics.jsonl").read_text().splitlines()] == [
        10,
        12,
    ]


def test_a_snapshot_samples_as_the_run_did_at_its_step(cache):
    flags = *NANO, "--decoder", TINY_DECODER, "--steps"
    call(train, *flags, 2, "--out", "short")
    call(train, *flags, 5, "--keep-every", 2)
    assert sorted(os.listdir("out/run/snapshots")) == ["0000002", "0000004"]
    ours, theirs = (
        call(sample, "--ckpt", run, "--num", 2, "--steps", 2)
        for run in ("out/run/snapshots/0000002", "short")
    )
    assert ours["step"] == 2 and contents(ours["out"] / "images") == contents(theirs["out"] / "images")


def test_previews_keep_to_the_micro_batch_follow_the_save_and_may_fail(cache, monkeypatch, capsys):
    rows, saved, forward = [], [], RiT.forward
    monkeypatch.setattr(RiT, "forward", lambda net, z, *rest: rows.append(len(z)) or forward(net, z, *rest))

    def out_of_memory(decoder, features):
        rows.append(len(features))
        saved.append(checkpoint.load("out/run").step)
        raise MemoryError

    monkeypatch.setattr(Decoder, "pixels", out_of_memory)
    flags = "--decoder", TINY_DECODER, "--micro-batch", 4, "--eval-every", 1, "--save-every", 1
    assert call(train, *NANO, *flags, "--steps", 2)["step"] == 2
    assert max(rows) == 2 * 4  # both branches of guidance
    assert saved == [1, 2, 2] and "no preview at step 1 (MemoryError" in capsys.readouterr().err


@pytest.mark.parametrize("out", [[], ["--out", "mine"]])
def test_a_killed_sample_job_resumes_to_the_same_files(at_call, out):
    flags = *OFFICIAL, "--steps", 2, "--num", 9, "--batch", 2, "--latents", "--npz"
    whole = contents(call(sample, *flags, "--out", "whole")["out"])
    calls = at_call(sample, "draw", 4, die)
    with pytest.raises(KeyboardInterrupt):
        call(sample, *flags, *out)
    folder = Path("mine" if out else "out/samples/001")
    os.truncate(
        folder / "latents.npy", (folder / "latents.npy").stat().st_size - 10
    )  # as a kill may leave it
    begun = contents(folder)
    assert call(sample, *flags)["out"] != folder and contents(folder) == begun  # only --out resumes
    assert call(sample, *flags, "--out", folder)["out"] == folder and len(calls) == 4 + 5 + 3
    assert contents(folder) | {"samples.json": b""} == whole | {"samples.json": b""}


@pytest.mark.slow
def test_a_sample_job_killed_in_a_write_leaves_no_lock_and_resumes_on_two_processes():
    flags = *OFFICIAL, "--steps", 2, "--num", 9, "--batch", 2, "--latents", "--no-bf16", "--out"
    call(sample, *flags, "whole")
    assert interrupt("sample.py", *flags, "killed", at=("os.rename", "000005.png", 1)) == -signal.SIGKILL
    launch("sample.py", *flags, "killed", processes=2)
    assert contents(Path("killed")) | {"samples.json": b""} == contents(Path("whole")) | {"samples.json": b""}


def test_an_unfinished_sample_job_refuses_other_weights_and_settings(cache, at_call):
    call(train, *NANO, "--steps", 1)
    flags = "--steps", 1, "--num", 4, "--batch", 2, "--latents", "--out", "mine"
    at_call(sample, "draw", 2, die)
    with pytest.raises(KeyboardInterrupt):
        call(sample, *flags)
    before = contents(Path("mine"))
    assert json.loads(before["samples.json"])["step"] == 1
    for change, cause in ((["--seed", 1], "seed 0, not 1"), (["--decoder", TINY_DECODER], "another decoder")):
        with pytest.raises(UserError, match=cause):
            call(sample, *flags, *change)
    call(train, "--steps", 2)
    with pytest.raises(UserError, match="other weights, of step 1"):
        call(sample, *flags)
    assert contents(Path("mine")) == before
