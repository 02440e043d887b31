import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, call

import decode
import sample
import train
from support import checkpoint
from support.errors import UserError
from support.files import read_tensors, write_tensors

KEEP_REPLACING = """
import os
while True:
    for name in ("1", "2"):
        os.link(name, "next")
        os.replace("next", "live")
"""


def test_a_file_that_is_being_replaced_reads_as_one_whole_save():
    """The headers differ in length, as two steps' do, so one's offsets are wrong for the other's bytes."""
    saves = {step: {"weight": torch.arange(100.0) * step} for step in (0, 1, 2)}
    for step, name in enumerate(("live", "1", "2")):
        write_tensors(Path(name), saves[step], {"step": step, "padding": "x" * 16 * step})
    writer, changes, last = subprocess.Popen([sys.executable, "-c", KEEP_REPLACING]), 0, 0
    deadline = time.monotonic() + 60
    try:
        while changes < 200:
            assert writer.poll() is None and time.monotonic() < deadline
            tensors, record = read_tensors(Path("live"))
            assert torch.equal(tensors["weight"], saves[record["step"]]["weight"])
            changes, last = changes + (record["step"] != last), record["step"]
    finally:
        writer.kill()
        writer.wait(60)


def test_processes_that_loaded_different_saves_stop(cache, monkeypatch):
    flags = "--model", "nano", "--batch", 8, "--steps"
    call(train, *flags, 1)
    earlier = read_tensors(Path("out/run", checkpoint.STATE))[1]["step"]
    monkeypatch.setattr(checkpoint, "gather", lambda step: [earlier, step])  # the other process was quicker
    checkpoint.load_together("out/run")
    call(train, *flags, 2)
    with pytest.raises(UserError, match="saved new weights while"):
        checkpoint.load_together("out/run")


@pytest.mark.parametrize("classes", [["ash"], ["ash", "ash"], ["ash", "birch", "cedar"]])
def test_classes_that_do_not_fit_the_weights_are_refused(classes):
    shutil.copytree(ROOT / "tests/stored/run", "run")
    info = json.loads(Path("run/run.json").read_text())
    info["spec"]["classes"] = classes
    Path("run/run.json").write_text(json.dumps(info))
    with pytest.raises(UserError, match="must name 2 different classes"):
        checkpoint.load("run")


def test_the_decoder_fitted_on_a_runs_cache_wins_and_is_named(pipeline, capsys, monkeypatch):
    shutil.copytree(pipeline / "cache", "cache", ignore=shutil.ignore_patterns("decoder.*"))
    call(train, "--init-from", pipeline / "run", "--batch", 4, "--steps", 1, "--keep-every", 1)
    own, inherited = Path("out/run/decoder.safetensors"), pipeline / "cache/decoder.safetensors"
    assert own.read_bytes() == inherited.read_bytes()
    fitted = call(decode, "--steps", 1, "--width", 32)["decoder"]
    assert call(sample, "--num", 1, "--steps", 1)["decoder"] == fitted
    assert f"decoder: {fitted}" in capsys.readouterr().err
    assert checkpoint.load("out/run/snapshots/0000001").decoder == fitted
    call(train, "--steps", 2)
    assert own.read_bytes() == fitted.read_bytes() != inherited.read_bytes()
    assert f"decoder: {fitted}" in capsys.readouterr().err
    call(train, "--steps", 3, "--decoder", inherited)  # but one that was asked for stays
    call(train, "--steps", 4)
    assert checkpoint.load("out/run").decoder == own and own.read_bytes() == inherited.read_bytes()
