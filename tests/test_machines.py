"""Machines that differ from the one that runs the tests, simulated."""

import ctypes
import errno
import fcntl
import os
import platform
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import OFFICIAL, ROOT, call, launch, make_photos, write_cache

import geometry
import sample
import train
from model import RiT
from support import devices, download, memory, official
from support.cache import Cache
from support.errors import UserError
from support.images import Images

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

    monkeypatch.setattr(download, "from_url", start_download)  # of the statistics
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(Path("assets").absolute()))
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
    """Two checkpoints of 13.5 GB or of 2.7, and 4.4 GB of downloads, with 2.7 twice for a while."""
    card()
    with pytest.raises(UserError, match=r"needs 34\.1 GB .* 30 GB free.*--tune light"):
        fine_tune(free=30 * GB)
    with pytest.raises(UserError, match=r"needs 12\.5 GB"):
        fine_tune("--tune", "light", free=12 * GB)
    with pytest.raises(Downloading):
        fine_tune("--tune", "light", free=13 * GB)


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


@pytest.mark.parametrize(
    "flags, compiler, compiled",
    [("", "g++", False), ("--compile", "g++", True), ("--batch 1000", "g++", True)]
    + [("--batch 1000", "none", False), ("--batch 1000 --no-compile", "g++", False)],
)
def test_a_cpu_compiles_long_runs_or_when_asked(cache, monkeypatch, flags, compiler, compiled):
    Path(compiler).touch(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(train, "distribute", distribute := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        call(train, "--model", "nano", "--batch", 8, "--steps", 1000, *flags.split())
    assert distribute.call_args.args[1] == compiled


@pytest.mark.slow
def test_a_run_that_cannot_be_compiled_trains_as_it_is_written(cache):
    flags = "--model", "nano", "--batch", 4, "--steps", 2
    broken = {"CXX": "false", "TORCHINDUCTOR_CACHE_DIR": str(Path("compiled").absolute())}
    result = launch("train.py", *flags, "--compile", env=broken)
    assert result["loss"] == call(train, *flags, "--out", "plain")["loss"]


def test_sampling_imports_nothing_slow():
    script = "import nanorit, sys; nanorit.main(); print(*sys.modules)"
    flags = "sample", "--ckpt", ROOT / "tests/stored/b539d5b/run", "--steps", "1", "--num", "1"
    line = [sys.executable, "-c", script, *flags]
    imported = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True).split()
    assert "torch" in imported and not {"timm", "matplotlib", "sympy", "torch._dynamo"} & set(imported)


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


@pytest.mark.parametrize("number", [37, 38, 95, 524])
def test_a_disk_without_locks_trains_and_resumes_after_a_kill(cache, monkeypatch, capsys, number):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(number, "no locks")))
    call(train, "--model", "nano", "--batch", 4, "--steps", 1)
    assert capsys.readouterr().err.count("has no locks") == 1
    Path("out/run/.lock").write_text("4242\nanother-node\n")
    assert call(train, "--steps", 2)["step"] == 2


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_read_only_folder_gets_advice(cache, monkeypatch, number):
    """Permissions would not stop root."""
    monkeypatch.setattr("support.files.open", Mock(side_effect=OSError(number, "no")), raising=False)
    with pytest.raises(UserError, match="cannot write to cache .* Copy it"):
        call(train, "--out", "cache")


def test_a_listing_passes_over_lost_and_found_and_asks_about_each_file_once(monkeypatch):
    make_photos(Path("photos"), {"a": 3, "b": 3, "lost+found": 1})
    monkeypatch.setattr(os, "stat", stat := Mock(wraps=os.stat))
    images = Images(Path("photos"))
    images.fingerprint()
    assert images.classes == ["a", "b"]
    assert sum(str(one.args[0]).endswith(".png") for one in stat.call_args_list) == 6


def test_geometry_that_cannot_fit_is_refused_before_any_image_is_read(monkeypatch):
    np.savez("many.npz", images=np.zeros((10_000, 8, 8), np.uint8))
    monkeypatch.delattr(Images, "batches")
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 9 * GB, limits[1]))
    try:
        with pytest.raises(UserError, match="10000 images need 10.3 GB of memory. Lower --num"):
            call(geometry, "--images", "many.npz", "--spaces", "pixel")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_several_processes_allow_for_a_second_copy_of_the_gradients(monkeypatch):
    alone = memory.fixed_bytes(official.XL, "all")
    monkeypatch.setattr(memory, "WORLD", 8)
    assert memory.fixed_bytes(official.XL, "all") - alone == pytest.approx(2.7 * GB, rel=0.01)


def bytes_from_disk():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def test_a_cold_cache_is_read_about_once():
    features = torch.randn(64, 2, 257, 384).half()
    folder = write_cache(Path("cache"), features, torch.zeros(64).long(), ["a"])
    cache = Cache(folder)
    with open(folder / "features-000.bin") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = np.array([40, 3, 22, 63, 11])
    before = bytes_from_disk()
    batch = cache.read(rows, True)
    read = bytes_from_disk() - before
    assert torch.equal(batch, features[rows, 1])
    if not read:
        pytest.skip("this folder is held in memory")
    assert read <= 1.2 * batch.nbytes
