"""What a release wrote (tests/stored) still opens, samples and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, call
from PIL import Image

import sample
import train

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("decoder", [[], ["--decoder", STORED / "cache/decoder.safetensors"]])
def test_the_run_samples_the_same_pictures(decoder):
    flags = "--num", 2, "--steps", 5, "--latents", "--no-bf16"
    out = call(sample, "--ckpt", STORED / "run", *flags, *decoder)["out"]
    np.testing.assert_allclose(
        np.load(out / "latents.npy"), np.load(STORED / "samples/latents.npy"), atol=1e-4
    )
    for name in ("images/ash/000000.png", "images/birch/000001.png"):
        ours, theirs = (np.array(Image.open(folder / name), int) for folder in (out, STORED / "samples"))
        assert theirs.std() > 10 and np.abs(ours - theirs).max() <= 1


@pytest.mark.parametrize("flags", [[], ["--model", "nano", "--batch", 4, "--lr", 0.01]])
def test_the_run_resumes_on_its_cache_to_the_same_losses(flags):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)

    result = call(train, *flags, "--no-bf16", "--steps", 65, "--out", "run")
    expected = json.loads(Path("resumed.json").read_text())
    del expected["validation_loss"]  # which was of training images: this run holds none out
    assert "validation_loss" not in result
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)
