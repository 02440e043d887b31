"""One script of a comparison, in a process of its own.

Nothing of nanoRiT is imported here: the working tree's edits must not reach a job that runs other code.
"""

import os
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import torch


class Job(NamedTuple):
    name: str
    script: Path
    flags: tuple[str, ...]
    out: Path  # beside it go its messages as .log, and its result as .json


def work(job: Job, processes: int, threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    sys.path.insert(0, str(job.script.parent))
    sys.argv = [str(job.script), *job.flags, "--out", str(job.out)]
    for suffix, stream in ((".stdout", sys.stdout), (".log", sys.stderr)):
        with job.out.with_suffix(suffix).open("wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    if processes == 1:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", "--"]
        os.execv(sys.executable, [sys.executable, *torchrun, *sys.argv])
