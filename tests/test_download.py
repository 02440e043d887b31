"""RiT-XL by name, from a local server that has small files of the same formats. torch.load is the oracle."""

import argparse
import hashlib
import json
import shlex
import shutil
import threading
import zipfile
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import OFFICIAL, ROOT, TINY, TINY_DECODER, TINY_STATS, call, make_photos
from hub import Hub
from huggingface_hub import constants
from matplotlib.image import imread

import nanorit
import sample
from support import checkpoint, download, official, pth
from support.errors import UserError

SAVED = torch.load(TINY, "cpu", weights_only=False)
SET_BYTES = sum(tensor.nbytes for tensor in SAVED["model_ema1"].values())
BRIEFLY = "--steps", 2, "--num", 2, "--latents"


def publish_stats(hub, path, monkeypatch):
    hub.revisions["github"] = {path.name: path}
    monkeypatch.setattr(official, "STATS_URL", f"{hub.url}/store/github/{path.name}")
    monkeypatch.setattr(official, "STATS_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub({"checkpoint-last.pth": TINY, "model.pt": TINY_DECODER}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        publish_stats(server, TINY_STATS, monkeypatch)
        yield server
        server.shutdown()


def load(entry="model_ema1"):
    return download.Remote(*official.XL_FILE, entry).load("advice")[0]


def assert_right(tensors, entry="model_ema1"):
    torch.testing.assert_close(tensors, dict(SAVED[entry]), rtol=0, atol=0)


def test_sampling_fetches_one_set_with_a_bar_and_then_needs_no_server(hub, monkeypatch, capsys):
    monkeypatch.setitem(official.DECODERS, ("an encoder of width 24", 64), "tiny/model.pt")
    whole = call(sample, *OFFICIAL, *BRIEFLY)
    first = call(sample, "--ckpt", "rit-xl", *BRIEFLY)
    assert hub.sent - TINY_DECODER.stat().st_size < 1.3 * SET_BYTES < TINY.stat().st_size / 3
    assert "at revision aaaaaaa" in capsys.readouterr().err
    hub.revisions.clear()
    again = call(sample, "--ckpt", "rit-xl", *BRIEFLY)
    for name in ("latents.npy", "grid.png"):
        assert len({(result["out"] / name).read_bytes() for result in (whole, first, again)}) == 1
    assert Counter(path.suffix for path in Path("assets").rglob("*.*") if path.is_file()) == {
        ".json": 2,
        ".safetensors": 2,
    }


@pytest.mark.parametrize("fault", ["cut", "short", "other range", "other bytes", "no ranges"])
def test_a_bad_reply_is_an_error_and_the_next_try_fetches_the_rest(hub, fault):
    hub.fault, hub.fault_from = fault, 0.8 * SET_BYTES
    with pytest.raises(UserError, match="checkpoint-last.pth"):
        load()
    assert not list(Path("assets").rglob("*.safetensors"))
    max(Path("assets").rglob("*.parts/*")).write_bytes(b"PK")  # as a kill may leave it
    hub.fault, hub.sent = None, 0
    assert_right(load())
    assert hub.sent < 0.75 * SET_BYTES


def test_one_dropped_connection_is_tried_again(hub, at_call):
    at_call(download.Remote, "read", 20, Mock(side_effect=ConnectionResetError))
    assert_right(load())


def test_all_parts_and_sets_come_from_the_first_revision(hub):
    hub.fault, hub.fault_from = "cut", SET_BYTES / 2
    with pytest.raises(UserError, match="same command fetches the rest"):
        load()
    torch.save(SAVED | {"model_ema1": SAVED["model"], "model": SAVED["model_ema2"]}, "newer.pth")
    hub.fault, hub.main = None, "b" * 40
    hub.revisions[hub.main] = {"checkpoint-last.pth": Path("newer.pth")}
    assert_right(load())
    assert_right(load("model"), "model")
    del hub.revisions["a" * 40]
    with pytest.raises(UserError, match="no longer at the revision .* Delete .*assets"):
        load("model_ema2")


@pytest.mark.parametrize("how", ["by the user", "by a server that ignores ranges"])
def test_a_whole_file_is_downloaded_once(hub, how):
    if how == "by the user":
        huggingface_hub.hf_hub_download(*official.XL_FILE)
    else:
        hub.fault = "no ranges"
        assert_right(load())
    hub.revisions.clear()
    assert_right(load("model"), "model")


def test_jobs_that_want_one_set_download_it_once(hub):
    with ThreadPoolExecutor(3) as pool:
        for tensors in pool.map(lambda _: load(), range(3)):
            assert_right(tensors)
    assert hub.sent < 1.3 * SET_BYTES


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--classes macow", "Closest names: macaw"),
        ("--solver geork2 --geork2 rnak 3", "unknown GeoRK2 setting"),
        ("--num 1000000000", "--num must be at most"),
        ("--decoder nowhere.pt", "nowhere.pt does not exist"),
        (f"--decoder {TINY_DECODER}", "not dinov2-s at 256"),
        (f"--stats {TINY_DECODER}", "feature statistics"),
        ("--out taken", "already holds grid.png"),
        ("", "could not download .*gone.pt"),
    ],
)
def test_what_can_be_refused_is_refused_before_the_download(hub, monkeypatch, flags, cause):
    monkeypatch.setattr(official, "STATS_URL", f"{hub.url}/store/github/gone.pt")
    Path("taken").mkdir()
    Path("taken/grid.png").touch()
    with pytest.raises(UserError, match=cause):
        call(sample, "--ckpt", "rit-xl", *flags.split())
    assert hub.sent == 0


def test_a_small_disk_is_refused_and_a_full_one_is_named(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=SET_BYTES))
        with pytest.raises(UserError, match=r"needs 7\.08 GB .*HF_HOME"):
            call(sample, "--ckpt", "rit-xl")
        assert hub.sent == 0
        with pytest.raises(UserError, match="HF_HOME"):
            nanorit.load("rit-xl")
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: Path("/dev/full").write_text("x"))
    with pytest.raises(UserError, match="No space left on device"):
        load()


def test_tensors_of_any_layout_read_as_torch_reads_them():
    grid = torch.arange(24.0).view(4, 6)
    marked = torch.nn.Parameter(grid + 1)
    marked.note = "which changes how it is pickled"
    tensors = {"turned": grid.T, "slice": grid[1:, ::2], "half": grid.bfloat16(), "count": torch.tensor(7)}
    tensors |= {"mask": grid > 5, "plain": grid + 2}
    tensors["plain"].note = marked.note
    tensors |= {"marked": marked, "empty": torch.zeros(0, 3)}
    flags = argparse.Namespace(lr=0.5, recent=deque([1, 2]), uses=Counter("ab"), tags={"x"}, a=np.ones(2))
    torch.save({"weights": tensors, "args": flags}, "odd.pth")
    found, plain = pth.load(Path("odd.pth"), "weights")
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert plain == {"lr": 0.5}


def test_one_changed_bit_in_a_file_on_disk_is_found():
    data = bytearray(TINY_DECODER.read_bytes())
    with zipfile.ZipFile(TINY_DECODER) as archive:
        largest = max(archive.infolist(), key=lambda record: record.file_size)
    data[largest.header_offset + largest.file_size // 2] ^= 1
    Path("model.pt").write_bytes(data)
    with pytest.raises(UserError, match="model.pt is damaged"):
        pth.load(Path("model.pt"))


def resized(tensors, sizes):
    """Random tensors with other lengths in place of some."""
    shapes = {key: [sizes.get(side, side) for side in tensor.shape] for key, tensor in tensors.items()}
    return {key: 0.1 * torch.randn(shape) for key, shape in shapes.items()}


@pytest.fixture
def dinov2():
    return download.from_hub(f"timm/{nanorit.ENCODERS['dinov2-s']}", "model.safetensors", "88 MB")


@pytest.mark.slow
def test_the_notebook_runs(dinov2, hub, monkeypatch):
    """On files as thin as the others, but with RiT-XL's tokens and classes. CI itself does the install."""
    sizes = {24: 384, 17: 257, 11: 1001}
    torch.save({"model_ema1": resized(SAVED["model_ema1"], sizes)}, "rit.pth")
    torch.save(resized(torch.load(TINY_DECODER), sizes), "rae.pt")
    stats = resized(torch.load(TINY_STATS), {24: 384, 4: 16})
    torch.save({key: 1 + tensor for key, tensor in stats.items()}, "stats.pt")
    publish_stats(hub, Path("stats.pt"), monkeypatch)
    hub.revisions[hub.main] = {"checkpoint-last.pth": Path("rit.pth"), "model.pt": Path("rae.pt")}
    hub.revisions[hub.main]["model.safetensors"] = dinov2
    make_photos(Path("flower_photos"), {"daisy": 2, "roses": 2})
    shorter = {"train": ["--steps", 1, "--batch", 2], "sample": ["--steps", 1]}
    shown = []
    cells = json.loads((ROOT / "colab.ipynb").read_text(encoding="utf-8"))["cells"]
    for line in [line for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]:
        if line.startswith("!nanorit"):
            _, name, *flags = shlex.split(line)
            call(getattr(nanorit, name), *flags, *shorter.get(name, ()))
        elif line.startswith("Image("):
            shown.append(eval(line, {"Image": lambda path: imread(path).shape[0]}))
    assert len(shown) == 2 and min(shown) > 256
    assert checkpoint.load("out/tuned").spec.classes == ["daisy", "roses"]
