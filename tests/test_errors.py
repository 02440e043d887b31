"""Bad input, missing files and no network: a short message, and nothing written."""

import argparse
import functools
import hashlib
import http.server
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import OFFICIAL, TINY, TINY_DECODER, TINY_STATS, contents, launch

import decode
import encode
import fid
import geometry
import sample
import train
from support import checkpoint, cli, decoders, download, official, pretrained
from support.errors import UserError

BAD = [
    (encode, "--images nowhere", "nowhere does not exist"),
    (encode, "--images .", "found no images"),
    (encode, "--images {}/photos --size 100", "multiple of 16"),
    (encode, "--images {}/photos --encoder clip", "unknown encoder"),
    (encode, "--images {}/photos --weights nowhere", "nowhere does not exist"),
    (decode, "", "no cache at cache"),
    (decode, "--steps 0", "--steps"),
    (train, "", "no cache at cache"),
    (train, "--cache {}/cache --model huge", "unknown model"),
    (train, "--cache {}/cache --batch 0", "--batch"),
    (train, "--cache {}/cache --lr nan", "--lr"),
    (train, "--cache {}/cache --steps 1 --epochs 1", "not both"),
    (train, "--cache {}/cache --init-from nowhere", "nowhere does not exist"),
    (train, "--cache {0}/cache --init-from {0}/run --no-cls", "comes from --init-from"),
    (train, "--cache {0}/cache --out {0}/photos", "holds other files"),
    (train, "--cache {}/cache --tune light", "needs weights to start from"),
    (train, "--cache {0}/cache --init-from {0}/run --tune light --optimizer muon", "no matrix to train"),
    (sample, "--ckpt nowhere", "nowhere does not exist"),
    (sample, "--ckpt {}/cache", "not a run"),
    (sample, "--ckpt {}/photos/cats/000.png", "cannot read"),
    (sample, "--ckpt {}/run --classes cots", "Closest names: cats"),
    (sample, "--ckpt {}/run --classes cats dogs --num 1", "cannot cover 2 classes"),
    (sample, "--ckpt {}/run --steps 0", "--steps"),
    (sample, "--ckpt {}/run --guidance inf", "--guidance"),
    (sample, "--ckpt {}/run --interval 0.9 0.1", "interval"),
    (sample, "--ckpt {}/run --solver rk4", "not one of"),
    (sample, "--ckpt {}/run --solver geork2 --geork2 rnak 3", "unknown GeoRK2 setting"),
    (sample, "--ckpt {}/run --solver geork2 --geork2 interval 1.5", "whole number"),
    (sample, f"--ckpt {{}}/run --decoder {TINY_DECODER}", "not dinov2-s at 32"),
    (fid, "{}/photos", "name a reference"),
    (fid, "{}/photos nowhere", "nowhere does not exist"),
    (fid, "{0}/photos {0}/photos --features vgg99", "unknown features"),
    (fid, "{0}/photos/$x^$ {0}/photos --features dinov2-s", "at least 4"),
    (fid, "{}/photos imagenet256 --features dinov2-s", "holds inception moments"),
    (geometry, "--images {}/photos", "at least 513"),
]


def fail(monkeypatch, main, config, flags):
    monkeypatch.setattr(sys, "argv", ["script", *flags])
    with pytest.raises(SystemExit) as stop:
        cli.run(main, config)
    return stop.value.code


@pytest.mark.parametrize("script, flags, cause", BAD)
def test_bad_input_gives_one_short_line_and_writes_nothing(pipeline, monkeypatch, script, flags, cause):
    before = contents(pipeline).keys()
    message = fail(monkeypatch, script.main, script.Config, flags.format(pipeline).split())
    assert cause in message and "\n" not in message and len(message) < 500
    assert not os.listdir() and contents(pipeline).keys() == before


def test_running_out_of_memory_names_the_flag(monkeypatch):
    message = fail(monkeypatch, lambda _: torch.empty(2**60, dtype=torch.uint8), train.Config, [])
    assert message.startswith("error: out of memory. Lower --micro-batch")


def test_a_newer_format_and_a_cut_file_are_refused(pipeline):
    run = shutil.copytree(pipeline / "run", Path("run"))
    os.truncate(run / checkpoint.STATE, 50_000)
    with pytest.raises(UserError, match="cannot read"):
        checkpoint.load("run")
    (run / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        checkpoint.load("run")


class Payload:
    def __reduce__(self):
        return shutil.copy, (str(TINY), "executed")


def test_objects_among_an_official_files_flags_are_read_past_and_never_run():
    flags = {"out": Path("x"), "lr": np.float64(1), "mean": np.ones(2), "hook": Payload(), "pred_type": "v"}
    torch.save(
        torch.load(TINY, "cpu", weights_only=False) | {"args": argparse.Namespace(**flags)}, "objects.pth"
    )
    ours, plain = (checkpoint.load(name, stats=TINY_STATS) for name in ("objects.pth", str(TINY)))
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())
    assert ours.spec.prediction == "v" and not Path("executed").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_objects_in_place_of_weights_are_refused_and_never_run(zipped):
    torch.save({"model_ema1": Payload()}, path := Path("bad.pth"), _use_new_zipfile_serialization=zipped)
    readers = (
        lambda: official.read_rit(path, "ema"),
        lambda: official.read_stats(path),
        lambda: decoders.read(path, "dinov2-s", 256),
        lambda: pretrained.inception(path, torch.device("cpu")),
    )
    for read in readers:
        with pytest.raises(UserError, match="bad.pth"):
            read()
    assert not Path("executed").exists()


def test_an_official_file_needs_every_weight_and_nothing_else():
    weights = torch.load(TINY, "cpu", weights_only=False)["model_ema1"]
    torch.save({"model_ema1": weights}, "bare.pth")
    assert checkpoint.load("bare.pth", stats=TINY_STATS).spec.shape.depth == 3
    del weights["net.blocks.1.mlp.w3.bias"]
    torch.save({"model_ema1": weights}, "partial.pth")
    with pytest.raises(UserError, match="lacks blocks.1.mlp.down.bias"):
        checkpoint.load("partial.pth", stats=TINY_STATS)


def test_the_released_model_refuses_other_statistics():
    with pytest.raises(UserError, match="not the published file"):
        checkpoint.load("rit-xl", stats=TINY_STATS)


def test_offline_runs_with_files_and_explains_without(tmp_path, pipeline):
    offline = {
        "HF_HUB_OFFLINE": "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }  # a notebook's
    empty = offline | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = launch("encode.py", "--images", pipeline / "photos", env=empty, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not Path("cache").exists()
    assert "model.safetensors (88 MB)" in done.stderr and "connected machine" in done.stderr
    assert launch("sample.py", *OFFICIAL, "--steps", 1, "--num", 1, env=empty)["passes"] == 1
    flags = "--images", pipeline / "photos", "--size", 16, "--components", 2, "--pairs", 0
    assert launch("geometry.py", *flags, env=offline)["dinov2-s"]["images"] == 24


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=TINY_STATS.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_the_statistics_are_fetched_once_and_checked(server, monkeypatch):
    monkeypatch.setattr(download, "in_hub_cache", lambda *_: TINY)
    monkeypatch.setattr(official, "STATS_URL", f"{server}/{TINY_STATS.name}")
    with pytest.raises(UserError, match="not the published file"):
        checkpoint.load("rit-xl")
    assert not any(contents(Path("torch")).values())
    monkeypatch.setattr(official, "STATS_SHA256", hashlib.sha256(TINY_STATS.read_bytes()).hexdigest())
    assert checkpoint.load("rit-xl").spec.guidance == 3.7
    monkeypatch.setattr(official, "STATS_URL", f"{server}/gone/{TINY_STATS.name}")
    assert checkpoint.load("rit-xl").stats.mean.shape == (17, 24)  # from the first download
    with pytest.raises(UserError, match=r"missing.pt \(1 MB\).*pass it"):
        download.from_url(f"{server}/missing.pt", "1 MB", "pass it", "00")


def test_jobs_that_want_one_file_download_it_once_with_a_bar(server, capsys):
    checksum = hashlib.sha256(TINY.read_bytes()).hexdigest()
    with ThreadPoolExecutor(4) as pool:
        paths = set(
            pool.map(lambda _: download.from_url(f"{server}/{TINY.name}", "", "", checksum), range(4))
        )
    said = capsys.readouterr().err
    assert paths.pop().read_bytes() == TINY.read_bytes()
    assert said.count("GET /") == 1 and "100%" in said


def test_git_blob_checksums():
    Path("hello").write_bytes(b"hello\n")
    download.verify(
        Path("hello"), "git:ce013625030ba8dba906f756967f9e9ca394464a", "hello"
    )  # from git hash-object
    with pytest.raises(UserError):
        download.verify(Path("hello"), "git:ce02", "hello")
