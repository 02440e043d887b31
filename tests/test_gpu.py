"""The pipeline on a CUDA or MPS device, against the CPU."""

import numpy as np
import pytest
import torch
from helpers import OFFICIAL, launch

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
BEST = {"NANORIT_DEVICE": ""}


@pytest.mark.parametrize("solver", ["heun", "geork2"])
def test_samples_match_the_cpus(solver):
    flags = *OFFICIAL, "--solver", solver, "--steps", 5, "--num", 4, "--latents", "--out"
    launch("sample.py", *flags, "cpu", "--no-bf16")
    exact = np.load("cpu/latents.npy")
    for precision, tolerance in (("--no-bf16", 1e-3), ("--bf16", 0.1)):
        launch("sample.py", *flags, precision[2:], precision, env=BEST)
        assert np.linalg.norm(np.load(f"{precision[2:]}/latents.npy") - exact) < tolerance * np.linalg.norm(
            exact
        )


def test_the_pipeline_trains_and_resumes(pipeline):
    launch("encode.py", "--images", pipeline / "photos", "--size", 32, env=BEST)
    assert launch("decode.py", "--steps", 100, env=BEST)["psnr"] > 10
    first, second = (
        launch("train.py", "--model", "nano", "--batch", 8, "--steps", n, env=BEST) for n in (20, 200)
    )
    assert second["validation_loss"] < first["validation_loss"]
