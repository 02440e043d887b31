"""Training and sampling for compare.py, each in a process of its own and with the code that it is given.

A folder is named after everything that its result depends on. So a stopped job resumes, comparisons share
their baseline, and an edit never meets an old result.
"""

import hashlib
import io
import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from itertools import pairwise
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import Any

import torch
from job import Job, work

from support import cli, devices, files
from support.errors import require
from support.files import samples_record
from support.run import ROOT, sources

DIVERGED = "Run again with a lower --lr"
# Imported once for all jobs, since that takes longer than a short run.
PRELOADED = ["torch", "torch._dynamo", "timm", "scipy.stats", "matplotlib.figure", "tyro"]


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def read_code(root: Path) -> dict[str, bytes]:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sources(root)}


def code_at(revision: str) -> dict[str, bytes]:
    command = ["git", "-C", str(ROOT), "archive", "--end-of-options", revision]
    done = subprocess.run(command, capture_output=True)
    require(done.returncode == 0, f"--against {revision}: {done.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
        return read_code(Path(folder))


def freeze(code: dict[str, bytes], folder: Path) -> None:
    """A copy to run from, so that you can go on editing."""
    for name, text in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)


@dataclass(frozen=True)
class Trial:
    """One seed of one variant."""

    name: str
    code: Path
    training: tuple[str, ...]
    sampling: tuple[str, ...]
    inputs: str  # identifies the cache and any weights to start from

    @property
    def run(self) -> Path:
        return self.code.parents[1] / "runs" / digest(self.code.name, self.training, self.inputs)

    @property
    def samples(self) -> Path:
        return self.run.parents[1] / "samples" / digest(self.run.name, self.sampling)

    def metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def flag(self, name: str) -> str:
        """The last value that training is given for it."""
        return dict(pairwise(self.training))[name]

    def result(self) -> dict[str, Any]:
        """What train.py gave."""
        return json.loads(self.run.with_suffix(".json").read_text())


@dataclass
class Launcher:
    jobs: int
    processes: int

    def __post_init__(self) -> None:
        # Under this name multiprocessing leaves our script, and so the working tree, out of each job.
        sys.modules["__main__"].__spec__ = ModuleSpec("__main__", None)
        forkserver.set_forkserver_preload(PRELOADED)
        forkserver.ensure_running()  # it imports while the judge loads

    def run(self, trials: list[Trial], essential: str) -> set[str]:
        """Train and sample them all. Returns the variants that diverged, which the essential one must not."""
        training = [Job(t.name, t.code / "train.py", t.training, t.run) for t in trials]
        ruined = self.complete("train", training, essential)
        diverged = {trial.name for trial in trials if trial.run in ruined}
        sampling = [
            Job(t.name, t.code / "sample.py", (*t.sampling, "--ckpt", str(t.run)), t.samples)
            for t in trials
            if t.name not in diverged
        ]
        self.complete("sample", sampling, essential)
        return diverged

    def step_seconds(self, probe: Trial, essential: str) -> float | None:
        """Timed once for each way of sharing the machine, so that a resumed comparison keeps its lengths."""
        probe = replace(probe, inputs=digest(probe.inputs, self, torch.get_num_threads(), devices.best()))
        if not probe.run.with_suffix(".json").exists():
            shutil.rmtree(probe.run, ignore_errors=True)  # the rest of a stopped one would be too few steps
        if self.complete(
            "time", [Job(probe.name, probe.code / "train.py", probe.training, probe.run)], essential
        ):
            return None
        cause = f"{probe.name}: its train.py reports no step_seconds, which --equal time needs"
        require("step_seconds" in probe.result(), f"{cause}. Give the variant its own --steps instead")
        return probe.result()["step_seconds"]

    def complete(self, label: str, jobs: list[Job], essential: str) -> set[Path]:
        """Run those that have no result yet, each once. Returns the folders of those that diverged."""
        waiting = list({job.out: job for job in reversed(jobs) if not is_done(job)}.values())
        threads = max(torch.get_num_threads() // (self.jobs * self.processes), 1)
        context = multiprocessing.get_context("forkserver")
        running: dict[Any, tuple[Any, Job]] = {}
        ruined = set()
        with ExitStack() as stack, cli.progress(label, len(waiting)) as bar:
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
            while waiting or running:
                while waiting and len(running) < self.jobs:
                    job = waiting.pop()
                    job.out.parent.mkdir(exist_ok=True)
                    process = context.Process(target=work, args=(job, self.processes, threads))
                    process.start()
                    stack.callback(process.join)
                    stack.callback(process.terminate)  # at which training saves, and stops
                    running[process.sentinel] = process, job
                for sentinel in connection.wait(running):
                    process, job = running.pop(sentinel)
                    process.join()
                    if not collect(job, process.exitcode, may_diverge=job.name != essential):
                        ruined.add(job.out)
                    bar.update()
        return ruined


def is_done(job: Job) -> bool:
    return job.out.with_suffix(".json").exists() or bool(samples_record(job.out).get("complete"))


def collect(job: Job, status: int, may_diverge: bool) -> bool:
    """Keep the result of a job that has ended. False if it diverged."""
    output = job.out.with_suffix(".stdout")
    if status == 0:
        files.write_json(job.out.with_suffix(".json"), json.loads(output.read_bytes().splitlines()[-1]))
        output.unlink()
        return True
    log = job.out.with_suffix(".log")
    lines = log.read_text(errors="replace").splitlines() or ["no message"]
    cause = next((line for line in lines if line.startswith("error: ")), lines[-1])
    message = f"{job.name}: {job.script.name} failed: {cause.removeprefix('error: ')} (see {log})"
    require(may_diverge and DIVERGED in cause, message)
    cli.say(message)
    return False
