"""The demo: what it chooses, what it keeps and what it says."""

import json
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import Mock

import agreement
import numpy as np
import pytest
import torch
from helpers import ROOT, call, make_photos

import decode
import demo
import encode
import sample
import train
from support import devices, official
from support.decoder_fit import FIT_STATE
from support.errors import UserError
from support.files import write_tensors


def commands(said):
    lines = [shlex.split(line)[2:] for line in said.splitlines() if line.startswith("$ ")]
    return {script: flags for script, *flags in lines}


@pytest.fixture
def planned(monkeypatch, capsys):
    """The commands that the demo would run on such a machine. Each is parsed, and none is run."""

    def plan(*flags, device="cpu", released=False):
        with monkeypatch.context() as patch:
            for script in (encode, decode, train, sample):
                patch.setattr(script, "main", Mock(return_value={}))
            patch.setattr(demo, "show_limit", Mock(return_value=(Path(), 0)))
            patch.setattr(devices, "best", lambda: torch.device(device))
            patch.setattr(official.Remote, "local", lambda _: released)
            call(demo, *flags)
        return {script: " ".join(flags) for script, flags in commands(capsys.readouterr().err).items()}

    return plan


def noise(count, side, colour=True):
    shape = (count, side, side, 3) if colour else (count, side, side)
    np.savez("set.npz", np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    return "--images", "set.npz"


@pytest.mark.parametrize(
    "side, colour, device, encoding, model",
    [
        (28, False, "cpu", "--size 64 --no-flip", "nano"),
        (28, False, "cuda", "--size 64 --no-flip", "nano"),
        (64, True, "cpu", "--size 128 --no-flip", "nano"),
        (64, True, "cuda", "--size 256 --no-flip", "xs"),
        (70, True, "cpu", "--size 96", "nano"),
        (70, False, "mps", "--size 96", "nano"),
        (70, True, "cuda", "--size 256", "xs"),
    ],
)
def test_the_images_and_the_machine_choose_the_recipe(planned, side, colour, device, encoding, model):
    plan = planned(*noise(20, side, colour), device=device)
    assert plan["encode.py"].endswith(encoding) and f"--model {model} " in plan["train.py"]


def test_size_beats_the_machine_and_fewer_images_get_fewer_steps(planned):
    few = planned(*noise(25, 70), "--size", 112, device="cuda")
    more = planned(*noise(100, 70), "--size", 112)
    assert few["encode.py"].endswith("--size 112")
    assert int(more["train.py"].split()[-1]) == 2 * int(few["train.py"].split()[-1])
    with pytest.raises(UserError, match="multiple of 16, not 0"):
        planned("--size", 0)


def test_a_decoder_is_fitted_unless_the_released_one_is_there(planned):
    assert "--width 384" in planned(*noise(20, 70), device="cuda")["decode.py"]
    assert "decode.py" not in planned(*noise(20, 70), device="cuda", released=True)
    assert "decode.py" in planned(*noise(20, 70), released=True)  # which is for 256 pixels alone


@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_folder_keeps_its_recipe_on_another_machine(planned, first, second):
    begun = planned(*noise(20, 70), device=first)
    Path("out/demo/cache").mkdir(parents=True)
    size = int(begun["encode.py"].split()[-1])
    Path("out/demo/cache/cache.json").write_text(json.dumps({"format": 1, "size": size, "flip": True}))
    assert planned(*noise(20, 70), device=second) == begun
    write_tensors(Path("out/demo/cache", FIT_STATE), {}, {"settings": "--steps 777 --batch 2", "step": 5})
    assert planned(*noise(20, 70), device=second)["decode.py"].endswith("--steps 777 --batch 2")
    with pytest.raises(UserError, match=f"holds a demo of size {size}"):
        planned(*noise(20, 70), "--size", 64)


@pytest.mark.slow
def test_a_run_of_another_recipe_stays_as_it_is_and_photos_can_be_added(pipeline, monkeypatch):
    shutil.copytree(pipeline, "out/flowers")
    monkeypatch.setattr(demo, "TINY", demo.Recipe("--model xs", model_steps=12, decoder_steps=5))
    weights = Path("out/flowers/run/checkpoint.safetensors").read_bytes()
    call(demo, "--images", pipeline / "photos", "--out", "out/flowers")
    assert Path("out/flowers/run/checkpoint.safetensors").read_bytes() == weights

    make_photos(Path("photos"), {"cats": 3, "owls": 3})
    section = (ROOT / "docs/your-data.md").read_text(encoding="utf-8").partition("## Adding photos")[2]
    encoding, training = (line.split() for line in re.findall(r"python \w+.py (.*)", section)[:2])
    call(encode, *encoding, "--size", 32)
    assert call(train, *training, "--batch", 4, "--steps", 2)["step"] == 2


@pytest.mark.slow
def test_the_demo_prints_commands_that_work_and_can_run_twice(capsys):
    real = np.load(demo.IMAGES)
    np.savez("few.npz", images=real["images"][:40], labels=real["labels"][:40], classes=real["classes"])
    first = call(demo, "--images", "few.npz", "--steps", 3, "--size", 32)
    said = capsys.readouterr().err
    printed = commands(said)
    assert list(printed) == ["encode.py", "decode.py", "train.py", "sample.py"]
    assert (
        re.findall(r"PSNR:? ([\d.]+) dB", said) == [f"{first['psnr']:.1f}"] * 2
    )  # the fit's, and at the end
    assert str(first["sheet"]) in said and first["sheet"].exists() and str(first["grid"]) in said
    assert call(train, *printed["train.py"], "--out", "again")["loss"] == first["loss"]
    second = call(demo, "--images", "few.npz", "--steps", 3, "--size", 32)
    assert second["grid"] != first["grid"] and second["grid"].read_bytes() == first["grid"].read_bytes()
    assert 0.78 < call(agreement, "--num", 10)["held_out_real"] < 0.88  # as published for linear models


@pytest.mark.slow
def test_a_trial_never_passes_for_the_demo_and_a_users_own_fit_stays():
    np.savez("few.npz", np.load(demo.IMAGES)["images"][:8])
    call(demo, "--images", "few.npz", "--steps", 1)
    with pytest.raises(UserError, match="decoder.safetensors has 1 steps, not 600. Choose another --out"):
        call(demo, "--images", "few.npz")
    fitted = call(decode, "--cache", "out/demo/cache", "--steps", 3, "--width", 32, "--overwrite")["decoder"]
    own = fitted.read_bytes()
    with pytest.raises(UserError, match="run/decoder.safetensors has 1 steps, not 2"):
        call(demo, "--images", "few.npz", "--steps", 2)
    Path("out/demo/run/decoder.safetensors").unlink()
    with pytest.raises(UserError, match="run has 1 steps, not 2"):
        call(demo, "--images", "few.npz", "--steps", 2)
    shutil.rmtree("out/demo/run")
    call(demo, "--images", "few.npz", "--steps", 2)
    assert fitted.read_bytes() == own == Path("out/demo/run/decoder.safetensors").read_bytes()
