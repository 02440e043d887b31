"""Training and sampling for compare.py, each in a process of its own and with the code that it is given.

A folder is named after everything that its result depends on. So a stopped job resumes, comparisons share
their baseline, and an edit never meets an old result.
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from support import cli, devices, files, run
from support.errors import UserError, require
from support.files import samples_record

DIVERGED = "Run again with a lower --lr"


class Diverged(UserError):
    pass


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def read_code(root: Path) -> dict[str, bytes]:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in run.sources(root)}


def code_at(revision: str) -> dict[str, bytes]:
    command = ["git", "-C", str(run.ROOT), "archive", "--end-of-options", revision]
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
    decoder: str  # identifies the decoder

    @property
    def run(self) -> Path:
        return self.code.parents[1] / "runs" / digest(self.code.name, self.training, self.inputs)

    @property
    def samples(self) -> Path:
        return self.run.parents[1] / "samples" / digest(self.run.name, self.sampling, self.decoder)

    def metrics(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def flag(self, name: str) -> str:
        """The last value that training is given for it."""
        return dict(pairwise(self.training))[name]

    def step_seconds(self) -> float:
        log = self.run.with_suffix(".log").read_text(encoding="utf-8", errors="replace")
        return float(["0", *re.findall(r"([\d.]+) ms a step", log)][-1]) / 1000


@dataclass
class Launcher:
    jobs: int
    processes: int

    def run(self, trials: list[Trial], essential: str) -> set[str]:
        """Train and sample them all. Returns the variants that diverged, which the essential one must not."""
        diverged = set()
        locks = {trial.run: Lock() for trial in trials}  # variants that differ in sampling alone share a run

        def complete(trial: Trial) -> None:
            try:
                with locks[trial.run]:
                    self.train(trial)
                    self.sample(trial)
            except Diverged as error:
                if trial.name == essential:
                    raise
                cli.say(str(error))
                diverged.add(trial.name)

        with ThreadPoolExecutor(self.jobs) as pool, cli.progress("runs", len(trials)) as bar:
            for _ in pool.map(complete, trials):
                bar.update()
        return diverged

    def step_seconds(self, probe: Trial) -> float:
        """Timed once for each way of sharing the machine, so that a resumed comparison keeps its lengths."""
        probe = replace(probe, inputs=digest(probe.inputs, self, torch.get_num_threads(), devices.best()))
        if not (probe.run / "result.json").exists():
            shutil.rmtree(probe.run, ignore_errors=True)  # the rest of a stopped one would be too few steps
        self.train(probe)
        return probe.step_seconds()

    def train(self, trial: Trial) -> None:
        if not (trial.run / "result.json").exists():
            result = self.launch(trial.name, trial.code / "train.py", trial.training, trial.run)
            files.write_json(trial.run / "result.json", result)

    def sample(self, trial: Trial) -> None:
        if not samples_record(trial.samples).get("complete"):
            flags = (*trial.sampling, "--ckpt", str(trial.run))
            self.launch(trial.name, trial.code / "sample.py", flags, trial.samples)

    def launch(self, name: str, script: Path, flags: tuple[str, ...], out: Path) -> dict[str, Any]:
        """The script's result. Its messages go to a log beside its folder."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={self.processes}", "--"]
        command = [
            sys.executable,
            *(torchrun if self.processes > 1 else []),
            str(script),
            *flags,
            "--out",
            str(out),
        ]
        threads = max(torch.get_num_threads() // (self.jobs * self.processes), 1)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        log = out.with_suffix(".log")
        log.parent.mkdir(exist_ok=True)
        with open(log, "ab") as file:
            start = file.tell()
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=file, env=environment)
        if done.returncode:
            lines = log.read_bytes()[start:].decode(errors="replace").splitlines() or ["no message"]
            cause = next((line for line in lines if line.startswith("error: ")), lines[-1])
            error = Diverged if DIVERGED in cause else UserError
            raise error(f"{name}: {script.name} failed: {cause.removeprefix('error: ')} (see {log})")
        return json.loads(done.stdout.splitlines()[-1])
