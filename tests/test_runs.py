"""A run folder: what it supplies, what it refuses, and that nothing changes it unasked."""

import json
from pathlib import Path

import pytest
from helpers import call, contents

import train
from support.checkpoint import STATE
from support.errors import UserError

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
    assert call(train, *flags) == whole | {"out": Path("out/run")}
    assert contents(Path("out/run")).keys() == contents(Path("whole")).keys()


def test_the_advice_after_an_early_blow_up_works(cache):
    with pytest.raises(UserError, match="a lower --lr and another --out"):
        call(train, *NANO, "--steps", 3, "--lr", 1e9)
    assert call(train, *NANO, "--steps", 3, "--out", "other")["step"] == 3
