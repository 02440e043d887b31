"""Time training, sampling, the decoder's fit and every command, beside the official RiT or another revision.

python experiments/bench.py --against HEAD --only train
python experiments/bench.py --official ../RiT
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import noise_cache, report
from timed import DEVICE, Job
from trials import code_at, freeze

import demo
from model import SIZES
from support import cli, decoders, devices
from support.errors import UserError, require, require_at_least
from support.run import ROOT

GPU = DEVICE == "cuda"
TRAINING = {  # the token grid, the batch on a CPU and on a GPU, and other flags
    "nano": (6, 64, 64, demo.MEDIUM.training.split()),
    "xs": (16, 8, 128, []),
    "s": (16, 8, 128, []),
    "xl": (16, 2, 192, []),
}
PYTHON = (
    "import nanorit; rit = nanorit.load('out/run'); rit.decode(rit.encode(rit.sample(num={num}, steps=10)))"
)
COMMANDS = {  # later ones read what earlier ones wrote
    "encode": "encode.py --images photos --size 128",
    "decode": "decode.py --steps {steps}",
    "train": "train.py --model nano --batch 64 --steps {steps}",
    "sample": "sample.py --steps 10 --num {num} --out samples",
    "fid": "fid.py samples photos --features dinov2-s",
    "geometry": "geometry.py --images photos --size 128 --components 16 --pairs 0",
}


@dataclass
class Config:
    only: tuple[str, ...] = ("train", "sample", "fit", "commands")
    """Cases whose names start with one of these, such as "train xs". The last two download DINOv2-S."""
    official: Path | None = None
    """A clone of github.com/lezhang7/RiT. It needs `pip install transformers einops`."""
    against: str | None = None
    """A git revision of this project, or a folder that holds one."""
    repeats: int = 100 if GPU else 10
    """Training steps to time."""
    rounds: int = 1
    """Time each side this often, in turn, and take its median. For a machine whose speed drifts."""
    out: Path = Path("out/bench")


def make_photos(folder: Path, count: int) -> None:
    """JPEGs of 500 x 375 with shapes and grain, in two classes."""
    rng = np.random.default_rng(0)
    for index in range(count):
        shapes = Image.fromarray(rng.integers(0, 224, (6, 8, 3), np.uint8)).resize((500, 375))
        grainy = np.array(shapes) + rng.integers(0, 32, (375, 500, 1), np.uint8)
        path = folder / "photos" / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy).save(path)


def python(arguments: list[Any], folder: Path, code: Path = ROOT) -> str:
    """Its last line of output. The error is the last line of a traceback, or our own message."""
    paths = os.pathsep.join([str(code), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": paths, "NANORIT_DEVICE": DEVICE}  # the one that the official code gets
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"the code in {code} failed: {last} (status {done.returncode})")
    return done.stdout.strip().rpartition("\n")[2]


def speed(job: Job, folder: Path) -> float:
    """In images a second. The official code cannot accumulate, so it gets the largest batch that fits."""
    try:
        result = python(
            [Path(__file__).with_name("timed.py"), json.dumps(asdict(job))], folder, Path(job.code)
        )
    except UserError as error:
        if job.kind != "official_training" or "out of memory" not in str(error):
            raise
        cli.say(f"the official code runs out of memory at batch {job.batch}")
        return speed(replace(job, batch=job.batch * 2 // 3), folder)
    return json.loads(result)["speed"]


def prepare(case: str, repeats: int, folder: Path) -> Job:
    """The case's input files, and our job."""
    kind, _, name = case.partition(" ")
    if kind == "sample":
        model, solver = name.split()
        return Job("our_sampler", "", 64 if GPU else 1, 1, [solver], SIZES[model])
    if kind == "fit":
        make_photos(folder, 500 if GPU else 100)
        python([ROOT / "encode.py", "--images", "photos", "--size", 256 if GPU else 96], folder)
        return Job("our_script", "", 8, 4 * repeats, ["decode.py"])
    grid, cpu_batch, gpu_batch, flags = TRAINING[name]
    cache = noise_cache(folder / "cache", 2048 if GPU else 128, grid)
    decoder = decoders.ConvDecoder(decoders.DecoderShape(cache.channels, grid, 32, 1))
    decoder.save(cache.folder / decoders.FILE, cache.encoder)  # or training would fetch the released one
    arguments = ["train.py", "--model", name, *flags, "--out", "{out}"]
    steps = max(repeats // 5, 1) if name == "xl" else repeats
    return Job("our_script", "", gpu_batch if GPU else cpu_batch, steps, arguments, SIZES[name], grid)


def measure(case: str, codes: dict[str, Path], config: Config, folder: Path) -> dict[str, str]:
    job = prepare(case, config.repeats, folder)
    jobs = {}
    for index, (name, code) in enumerate(codes.items()):
        arguments = [word.format(out=f"run{index}") for word in job.arguments]
        jobs[name] = replace(job, code=str(code), arguments=arguments)
    if config.official and case != "fit" and "geork2" not in case:
        kind = "official_training" if case.startswith("train") else "official_sampler"
        jobs["official"] = replace(job, kind=kind, code=str(config.official.resolve()))
        if devices.has_bf16(torch.device(DEVICE)) and not (GPU and kind == "official_training"):
            jobs["official, bfloat16"] = replace(jobs["official"], bf16=True)
    rounds = [[speed(one, folder) for one in jobs.values()] for _ in range(config.rounds)]
    speeds = dict(zip(jobs, np.median(rounds, axis=0), strict=True))
    row = {"case": f"{case}, batch {job.batch}", "ours": f"{speeds['ours']:.4g} images/s"}
    rivals = list(speeds)[1:]
    return row | {name: f"{speeds[name]:.4g} ({speeds['ours'] / speeds[name]:.2f} times)" for name in rivals}


def commands(codes: dict[str, Path], folder: Path) -> list[dict[str, str]]:
    """Each as a user types it, start-up included, on a small input and on one ten times as large."""
    rows: dict[str, dict[str, str]] = {}
    for scale in (1, 10):
        counts = {"steps": 10 * scale, "num": 16 * scale}
        for index, (name, code) in enumerate(codes.items()):
            place = folder / f"{scale}-{index}"
            make_photos(place, 48 * scale)
            lines = {case: line.format(**counts).split() for case, line in COMMANDS.items()}
            arguments = {case: [code / script, *flags] for case, (script, *flags) in lines.items()}
            for case, words in (arguments | {"import nanorit": ["-c", PYTHON.format(**counts)]}).items():
                start = time.perf_counter()
                python(words, place, code)
                title = f"{case}, {'large' if scale > 1 else 'small'}"
                rows.setdefault(title, {"case": title})[name] = f"{time.perf_counter() - start:.1f} s"
    return list(rows.values())


def main(config: Config) -> dict[str, Any]:
    cases = [f"train {name}" for name in TRAINING] + [f"sample {name} heun" for name in TRAINING]
    cases += ["sample xl geork2", "fit", "commands"]
    chosen = [case for case in cases if case.startswith(config.only)]
    require(chosen, f"--only matches none of: {', '.join(cases)}")
    require_at_least(1, config, "repeats", "rounds")
    if config.official:
        is_clone = (config.official / "denoiser.py").exists()
        require(is_clone, f"{config.official} is not a clone of the official RiT")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        codes = {"ours": ROOT}
        if config.against and Path(config.against, "train.py").exists():
            codes[config.against] = Path(config.against).resolve()
        elif config.against:
            codes[config.against] = Path(scratch, "against")
            freeze(code_at(config.against), codes[config.against])
        for case in chosen:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                new = (
                    commands(codes, folder) if case == "commands" else [measure(case, codes, config, folder)]
                )
            rows += new
            report(config.out / "bench.md", rows)  # after each case, since a later one may fail
    machine = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    return {"machine": machine, "torch": torch.__version__, "rows": rows}


if __name__ == "__main__":
    cli.run(main, Config)
