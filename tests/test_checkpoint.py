import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, call, contents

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


def drawn(run):
    return contents(call(sample, "--ckpt", run, "--num", 2, "--steps", 2)["out"] / "images")


def test_a_refit_changes_no_run_until_it_is_given_as_the_decoder(pipeline):
    shutil.copytree(pipeline / "cache", "cache")
    flags = "--model", "nano", "--batch", 4, "--steps", 2, "--keep-every", 2
    call(train, *flags)
    shutil.copytree("out/run", "backup")
    before = drawn("backup")
    own = Path("out/run/decoder.safetensors")
    good = own.read_bytes()
    refitted = call(decode, "--steps", 1, "--width", 32, "--overwrite")["decoder"]
    assert drawn("backup") == drawn("out/run/snapshots/0000002") == before
    call(train, *flags)
    call(train, "--steps", 3)
    assert own.read_bytes() == good != refitted.read_bytes()
    call(train, "--decoder", refitted)
    given = refitted.read_bytes()
    refitted.write_bytes(good)
    call(train, "--steps", 4)
    assert own.read_bytes() == given


def test_only_a_run_without_a_decoder_takes_its_caches(pipeline):
    shutil.copytree(pipeline / "cache", "cache", ignore=shutil.ignore_patterns("decoder.*"))
    flags = "--batch", 4, "--steps", 1, "--keep-every", 1
    call(train, *flags, "--model", "nano")
    call(train, *flags, "--init-from", pipeline / "run", "--out", "tuned")
    fitted = call(decode, "--steps", 1, "--width", 32)["decoder"]
    assert (
        checkpoint.load("out/run").decoder == checkpoint.load("out/run/snapshots/0000001").decoder == fitted
    )
    assert checkpoint.load("tuned").decoder.read_bytes() == (pipeline / fitted).read_bytes()
    call(train, "--steps", 2)
    assert Path("out/run/decoder.safetensors").read_bytes() == fitted.read_bytes()


def test_a_copied_run_samples_whatever_has_become_of_its_cache(pipeline, monkeypatch):
    shutil.copytree(pipeline / "cache", "cache")
    call(train, "--model", "nano", "--batch", 4, "--steps", 1)
    before = drawn("out/run")
    Path("cache/decoder.safetensors").write_bytes(b"damaged")
    assert drawn("out/run") == before
    stat = os.stat

    def private(path, **options):  # permissions would not stop root
        if "cache" in Path(path).parts[-2:]:
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", private)
    assert drawn("out/run") == before
    Path("out/run/decoder.safetensors").unlink()
    assert checkpoint.load("out/run").decoder is None
