import os

import pytest
import torch
from helpers import call, clustered_cache, make_photos

import decode
import encode
import train

os.environ["NANORIT_DEVICE"] = "cpu"  # exact comparisons need it; test_gpu.py covers the accelerator
os.environ["OMP_NUM_THREADS"] = "1"  # two tests run at a time
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "pipeline" in item.fixturenames:  # it downloads DINOv2
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bf16_cpu(monkeypatch):
    """Any CPU can emulate bfloat16, slowly."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})


@pytest.fixture
def at_call(monkeypatch):
    """Do `action` just before the nth call of a function."""

    def arrange(owner, name, nth, action):
        original, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(None)
            if len(calls) == nth:
                action()
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return arrange


@pytest.fixture
def cache(tmp_path):
    clustered_cache(tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """photos/, cache/ and run/ at 32 pixels, through the real DINOv2. Tests only read it."""
    root = tmp_path_factory.mktemp("pipeline")
    make_photos(root / "photos", {"cats": 12, "dogs": 10, "$x^$": 2})
    call(encode, "--images", root / "photos", "--out", root / "cache", "--size", 32)
    call(decode, "--cache", root / "cache", "--steps", 4, "--width", 32)
    call(
        train,
        "--cache",
        root / "cache",
        "--out",
        root / "run",
        "--model",
        "nano",
        "--batch",
        8,
        "--steps",
        10,
    )
    return root
