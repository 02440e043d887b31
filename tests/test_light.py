"""--tune light."""

import json
from pathlib import Path

import pytest
import torch
from helpers import TINY, TINY_STATS, call, clustered_cache, launch
from safetensors.torch import load_file
from test_train import agreement, assert_same_training

import train
from support import checkpoint
from support.checkpoint import STATE

LIGHT = "--init-from", TINY, "--stats", TINY_STATS, "--tune", "light", "--batch", 8


def test_only_biases_norms_and_labels_move_and_the_rest_is_stored_once(cache):
    call(train, *LIGHT, "--steps", 3)
    source = checkpoint.load(str(TINY), stats=TINY_STATS).model.state_dict()
    trained = {key for key in source if key.endswith("bias") or "norm" in key} | {"labels"}
    sets = {name: checkpoint.load("out/run", name).model.state_dict() for name in ("raw", "ema", "ema2")}
    for weights in sets.values():
        assert {key for key in source if not torch.equal(weights[key], source[key])} == trained
    assert not torch.equal(sets["raw"]["labels"], sets["ema"]["labels"])
    stored = sum(value.numel() for value in load_file(f"out/run/{STATE}").values())
    assert stored < 1.5 * sum(value.numel() for value in source.values())  # a full run stores 5 times


def test_the_averages_share_the_frozen_weights(cache, monkeypatch):
    states = []
    update = train.update
    monkeypatch.setattr(train, "update", lambda state, *rest: states.append(state) or update(state, *rest))
    call(train, *LIGHT, "--steps", 1)
    nets = states[0].model, *states[0].averages.values()
    assert len({net.patch_in.weight.data_ptr() for net in nets}) == 1
    assert len({net.labels.data_ptr() for net in nets}) == 3


def test_it_resumes_bit_identical(cache):
    flags = *LIGHT, "--checkpoint-activations", "--steps"
    call(train, *flags, 4, "--out", "whole")
    call(train, *flags, 2)
    call(train, "--steps", 4)
    torch.testing.assert_close(load_file(f"out/run/{STATE}"), load_file(f"whole/{STATE}"), atol=0, rtol=0)
    assert json.loads(Path("out/run/run.json").read_text())["training"]["tune"] == "light"


@pytest.mark.slow
def test_two_processes_give_the_same_update(cache):
    flags = *LIGHT, "--steps", 3, "--no-bf16", "--lr", 1e-4, "--out"
    call(train, *flags, "one")
    launch("train.py", *flags, "two", processes=2)
    assert_same_training("one", "two")


@pytest.mark.slow
def test_it_learns_new_classes():
    clustered_cache(Path("old"), classes=list("abcdefghijklmnopqrst"), each=5, seed=1)
    recipe = "--model", "nano", "--batch", 16, "--shift", 4.9, "--steps", 200
    call(train, *recipe, "--cache", "old", "--out", "source")
    centres = clustered_cache(Path("cache"))
    flags = "--init-from", "source", "--tune", "light", "--batch", 16
    call(train, *flags, "--steps", 1, "--out", "before")
    call(train, *flags, "--steps", 200, "--out", "after")
    assert agreement("before", centres) < 0.7
    assert agreement("after", centres) > 0.95
