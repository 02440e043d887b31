"""What the releases wrote (tests/stored) still opens, samples and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, call
from PIL import Image

import sample
import train

FIRST = ROOT / "tests/stored"
SECOND = FIRST / "b539d5b"


@pytest.mark.parametrize("stored", [FIRST, SECOND])
@pytest.mark.parametrize("decoder", ["run", "cache"])
def test_the_run_samples_the_same_pictures(stored, decoder):
    flags = ["--num", 2, "--steps", 5, "--latents", "--no-bf16"]
    if decoder == "cache":
        flags += ["--decoder", stored / "cache/decoder.safetensors"]
    out = call(sample, "--ckpt", stored / "run", *flags)["out"]
    expected = stored / "samples"
    np.testing.assert_allclose(np.load(out / "latents.npy"), np.load(expected / "latents.npy"), atol=1e-4)
    for name in ("images/ash/000000.png", "images/birch/000001.png"):
        ours, theirs = (np.array(Image.open(folder / name), int) for folder in (out, expected))
        assert theirs.std() > 10 and np.abs(ours - theirs).max() <= 1


@pytest.mark.parametrize("flags", [[], ["--model", "nano", "--batch", 4, "--lr", 0.01]])
def test_the_first_releases_run_resumes_to_the_same_losses(flags):
    shutil.copytree(FIRST, ".", dirs_exist_ok=True)
    result = call(train, *flags, "--no-bf16", "--steps", 65, "--out", "run")
    expected = json.loads(Path("resumed.json").read_text())
    del expected["validation_loss"]  # which was of training images: this run holds none out
    assert "validation_loss" not in result
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_stopped_muon_run_resumes_on_its_own_rows_of_a_cache_that_grew():
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    result = call(train, "--out", "run")
    expected = json.loads(Path("resumed.json").read_text())
    for key in ("step", "lr", "validation_loss"):
        assert result[key] == pytest.approx(expected[key], rel=1e-4)
