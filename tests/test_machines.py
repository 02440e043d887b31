"""Machines that differ from the one that runs the tests, simulated."""

import ctypes
import platform
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import OFFICIAL, call, launch, write_cache

import sample
import train
from model import RiT
from support import devices, download
from support.errors import UserError

GB = 10**9


@pytest.fixture
def card(monkeypatch):
    """Enough of a card to be asked about, and no more."""

    def install(memory=80 * GB, generation=8):
        monkeypatch.delenv("NANORIT_DEVICE")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: generation >= 8)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (generation, 0))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory)
        )
        monkeypatch.setattr(devices, "setup", lambda **_: torch.device("cuda"))

    return install


class Downloading(BaseException):
    pass


@pytest.fixture
def fine_tune(monkeypatch):
    """The README's fine-tune on a disk with this much room, up to its first download."""
    write_cache(Path("cache"), torch.ones(2, 1, 257, 384), torch.zeros(2).long(), ["a"], "dinov2-s", 256)

    def start_download(*_):
        raise Downloading

    def run(*flags, free=100 * GB):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        call(train, "--init-from", "rit-xl", *flags)

    monkeypatch.setattr(download, "from_hub", start_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    return run


@pytest.mark.parametrize("memory, generation", [(15.8 * GB, 7), (12.6 * GB, 8), (6.2 * GB, 8)])
def test_a_small_card_is_refused_before_the_download_with_flags_that_pass(
    card, fine_tune, memory, generation
):
    card(memory, generation)
    with pytest.raises(UserError, match="but the GPU has .* --checkpoint-activations, with --tune light"):
        fine_tune()
    assert not Path("out").exists()
    with pytest.raises(Downloading):
        fine_tune("--checkpoint-activations", "--tune", "light")


def test_a_small_disk_is_refused_before_the_download(card, fine_tune):
    """Two checkpoints of 13.5 GB or of 2.7, and 15.2 GB of downloads."""
    card()
    with pytest.raises(UserError, match=r"needs 42\.3 GB .* 30 GB free.*--tune light"):
        fine_tune(free=30 * GB)
    with pytest.raises(UserError, match=r"needs 20\.6 GB"):
        fine_tune("--tune", "light", free=20 * GB)
    with pytest.raises(Downloading):
        fine_tune("--tune", "light", free=21 * GB)


def test_a_nearly_full_disk_resumes_after_a_killed_save_and_repeats_a_finished_run(cache, monkeypatch):
    call(train, "--model", "nano", "--batch", 4, "--steps", 1)
    leftover = Path("out/run/.checkpoint.safetensors.partial")
    leftover.mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if leftover.exists() else GB))
    assert call(train)["step"] == 1
    assert call(train, "--steps", 2)["step"] == 2


def test_a_cache_that_the_released_model_cannot_read_is_refused_before_the_download(fine_tune):
    write_cache(Path("small"), torch.ones(2, 1, 17, 384), torch.zeros(2).long(), ["a"], "dinov2-s")
    with pytest.raises(
        UserError, match="rit-xl models dinov2-s at size 256, but the cache has dinov2-s at 64"
    ):
        fine_tune("--cache", "small")


def test_a_gpu_that_torch_cannot_use_stops_the_job_but_not_the_help(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # as with a driver older than torch's CUDA
    assert devices.setup().type == "cpu"  # since it was asked for
    monkeypatch.delenv("NANORIT_DEVICE")
    with pytest.raises(UserError, match="newer driver.*NANORIT_DEVICE=cpu"):
        call(train)
    with pytest.raises(SystemExit):
        call(train, "--help")
    assert "--micro-batch" in capsys.readouterr().out


@pytest.mark.parametrize("missing", ["nothing", "Ampere", "triton", "gcc", "Python.h"])
def test_compiling_is_the_default_only_where_it_can_work(card, monkeypatch, missing):
    card(generation=7 if missing == "Ampere" else 8)
    for name in {"gcc", "Python.h"} - {missing}:
        Path(name).touch(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(devices, "sysconfig", SimpleNamespace(get_config_var=lambda _: "."))
    monkeypatch.setattr(devices, "find_spec", lambda name: name != missing)
    assert train.Config().compile == (missing == "nothing")


def test_a_short_last_batch_is_not_compiled(monkeypatch):
    batches = []

    def record(graph, inputs):
        batches.append(max(len(value) for value in inputs if value.ndim == 3))
        return graph

    def compile_blocks(model):
        for block in model.blocks:
            block.compile(dynamic=False, backend=record)

    monkeypatch.setattr(RiT, "compile_blocks", compile_blocks)
    torch.compiler.reset()
    call(sample, *OFFICIAL, "--compile", "--num", 7, "--batch", 5, "--steps", 2, "--interval", 0, 1)
    assert set(batches) == {10}


def test_an_old_glibc_is_left_with_the_highest_threshold_that_it_takes(monkeypatch):
    settings = {}

    def mallopt(key, value):
        if key != -3 or value <= 32 * 2**20:
            settings[key] = value

    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.28"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    devices.tune_allocator(thrifty=False)
    assert settings[-3] == 32 * 2**20


@pytest.mark.slow
def test_an_error_under_torchrun_is_still_a_short_message():
    done = launch("train.py", processes=2, check=False)
    assert done.returncode and "error: no cache" in done.stderr and "UserError" not in done.stderr
