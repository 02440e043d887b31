import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import call

import train
from support import checkpoint, state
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


def test_a_resume_stops_if_another_job_saves_meanwhile(cache, monkeypatch):
    flags = "--model", "nano", "--batch", 8, "--steps"
    call(train, *flags, 1)
    call(train, *flags, 2, "--out", "other")

    def read_then_save(path, prefix):
        part = read_tensors(path, prefix)
        if prefix == "raw.":
            shutil.copy(Path("other", checkpoint.STATE), path)
        return part

    monkeypatch.setattr(state, "read_tensors", read_then_save)
    with pytest.raises(UserError, match="another job is still saving"):
        call(train, *flags, 3)
