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


def test_the_run_resumes_on_its_cache_to_the_same_losses():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    flags = "--model", "nano", "--batch", 4, "--lr", 0.01, "--no-bf16"
    result = call(train, *flags, "--steps", 65, "--out", "run")
    expected = json.loads(Path("resumed.json").read_text())
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)
