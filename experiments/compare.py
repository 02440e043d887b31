"""Did the idea help? Train a baseline and each variant on the same seeds, and judge their pictures.

python experiments/compare.py --cache out/flowers/cache --against HEAD
python experiments/compare.py --cache out/flowers/cache --variants "muon=--optimizer muon"
"""

import functools
import hashlib
import json
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import numpy as np
import scipy
import torch
import tyro
from common import RESNET, Judge, mean_std, read_reference, report
from torch import Tensor
from trials import Launcher, Trial, code_at, digest, freeze, read_code

import demo
import sample
import train
from support import batches, cli, decoders, files, official, run
from support.batches import spread
from support.cache import Cache, pixel_hashes
from support.checkpoint import STATE
from support.errors import UserError, require, require_at_least
from support.figures import plot, save_sheet
from support.files import exclusive
from support.images import Images

BASELINE = "baseline"
MOST_HELD_OUT = 500
NOT_RUN = {"encode.py", "decode.py", "demo.py", "fid.py", "geometry.py", "nanorit.py"}
PROBE_STEPS = 40
CONFIDENCE = 0.97  # of each of two intervals, so that the narrower one has 95%
LEAST_CHANGE = 0.02  # of the distance. A few pairs can agree closely on a change that no one could see
SHOWN = 10


@dataclass
class Config:
    cache: Path = Path("cache")
    out: Path = Path("out/compare")
    """Comparisons in one folder share their runs."""
    against: str | None = None
    """A git revision, whose code the baseline runs. The variants always run the working tree."""
    variants: tyro.conf.UseAppendAction[list[tuple[str, ...]]] = field(default_factory=list)
    """Each is "NAME=FLAGS" with flags of train.py, or "NAME=FLAGS | FLAGS" with flags of sample.py too."""
    recipe: str = f"{demo.TINY.training} --no-compile"
    """All runs' flags of train.py, in place of the default ones. Write --recipe='--model xs --batch 64'."""
    sampling: str = "--solver adams --steps 10 --batch 50"
    """All runs' flags of sample.py, in place of the default ones."""
    steps: int = 400
    """Of training, unless the flags give a length."""
    equal: Literal["steps", "time"] = "steps"
    """time gives each variant as many steps as it takes in the baseline's time."""
    seeds: int = 4
    num: int = 300
    """Samples of each run."""
    reference: Path | None = None
    """Real images that are not in the cache. Default: a fifth of the cache's, up to 500, are held out."""
    features: str | None = None
    """The judge, as in fid.py. Default: dinov2-b, or resnet18.a1_in1k if a run trains on dinov2-b."""
    jobs: int = 2
    """Runs at a time. They share the CPU's threads."""
    processes: int = 1
    """Start each run under torchrun with this many."""


def held_out_pixels(cache: Cache, count: int) -> Tensor:
    """The images that `train.py --held-out count` never trains on."""
    advice = "Pass other real images as --reference"
    rows = batches.split(cache, count).held_out
    require(
        len(rows) >= batches.LEAST_HELD_OUT, f"{cache.folder} has too few images to hold some out. {advice}"
    )
    try:
        images = Images.of_cache(cache.info)
    except UserError as error:
        raise UserError(f"{error}. Repeat encode.py where they are now. Or: {advice.lower()}") from error
    wanted = set(cache.hashes[rows].tolist())
    found: dict[int, Tensor] = {}
    for _, crops in images.batches(range(len(images)), cache.size, 256):
        hashed = zip(pixel_hashes(crops), crops, strict=True)
        found |= {key: crop.clone() for key, crop in hashed if key in wanted}
    pixels = [found[key] for key in dict.fromkeys(cache.hashes[rows]) if key in found]
    require(len(pixels) >= 0.8 * len(rows), f"{images.path} has changed since it was encoded. {advice}")
    return torch.stack(pixels)


def parse_variants(config: Config) -> dict[str, str]:
    require(config.variants or config.against, 'give --against HEAD, or --variants "NAME=FLAGS"')
    variants = {BASELINE: ""}
    for variant in list(chain(*config.variants)) or ["working tree="]:
        name, equals, flags = variant.partition("=")
        require(name and equals and not name.startswith("-"), f'a variant is "NAME=FLAGS", not "{variant}"')
        require(name not in variants, f"the name '{name}' is taken. Give each variant its own")
        variants[name] = flags
    return variants


def words(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"cannot read the flags {flags}: {error}") from error


def modified(*paths: Path) -> str:
    return digest([path.stat().st_mtime_ns for path in paths if path.is_file()])


def trials_of(
    name: str,
    flags: str,
    code: Path,
    config: Config,
    held_out: int,
    keep: Callable[[Path], Path],
    steps: int | None,
) -> list[Trial]:
    """One for each seed. What can be refused now is, and not after the baseline has trained."""
    own_training, _, own_sampling = flags.partition("|")
    training = ["--cache", str(config.cache), *words(config.recipe), *words(own_training)]
    sampling = ["--num", str(config.num), *words(config.sampling), *words(own_sampling)]
    asked = tyro.cli(train.Config, args=training, prog=f"{name}: train.py (flags of sample.py go after a |)")
    drawn = tyro.cli(sample.Config, args=sampling, prog=f"{name}: sample.py")
    train.check(asked)
    drawn.check()
    require(drawn.num == config.num, "the distance depends on the number of samples: set it with --num")
    require(asked.held_out is None, "every variant holds out the same images: leave --held-out out")
    own_length = asked.epochs or asked.steps
    require(
        config.equal == "steps" or not own_length, "--equal time sets the lengths from compare.py's --steps"
    )
    base = Cache(config.cache)
    cache = Cache(asked.cache)
    same = np.array_equal(cache.hashes, base.hashes) and np.array_equal(cache.labels, base.labels)
    require(same, f"{cache.folder} must hold the same images as {base.folder}, at the same size")
    decoder = drawn.decoder or asked.decoder or cache.folder / decoders.FILE
    decodable = decoder.exists() or (cache.encoder, cache.size) in official.DECODERS
    require(decodable, f"{decoder} does not exist. Fit it with decode.py --cache {cache.folder}")

    if decoder.exists():
        sampling += ["--decoder", str(keep(decoder))]
    training += ["--cache", str(asked.cache.resolve())]
    if not asked.epochs:
        steps = steps or asked.steps or config.steps
        training += ["--steps", str(steps), "--eval-every", str(max(steps // 2, PROBE_STEPS))]
    if held_out:
        training += ["--held-out", str(held_out)]
    source = [Path(asked.init_from), Path(asked.init_from, STATE)] if asked.init_from else []
    inputs = cache.info["id"] + files.fingerprint([cache.stats.mean]) + modified(*source)
    trials = []
    for seed in range(asked.seed, asked.seed + config.seeds):
        seeded = (*training, "--seed", str(seed)), (*sampling, "--seed", str(seed + drawn.seed))
        trials.append(Trial(name, code, *seeded, inputs))
    return trials


def check_edits(old: dict[str, bytes], new: dict[str, bytes], config: Config) -> None:
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    cli.say(f"changed since {config.against}: {', '.join(sorted(changed)) or 'nothing'}")
    if unused := " and ".join(sorted(changed & NOT_RUN)):
        advice = 'To judge a new cache or decoder, pass --variants "NAME=--cache OTHER"'
        require(
            changed - NOT_RUN or config.variants,
            f"only train.py and sample.py run, so the edit of {unused} would not. {advice}",
        )
        cli.say(f"only train.py and sample.py run, and not {unused}")


def choose_judge(asked: str | None, trials: dict[str, list[Trial]]) -> str:
    encoders = [Cache(Path(seeds[0].flag("--cache"))).encoder.split()[0] for seeds in trials.values()]
    used = {"dinov2-s", *encoders}  # a fitted decoder's losses use the first
    require(asked not in used, f"a loss uses {asked}, so it cannot judge. Choose other --features")
    return asked or (RESNET if "dinov2-b" in used else "dinov2-b")


def verdict(baseline: list[float], variant: list[float]) -> dict[str, Any]:
    """Student's interval for the mean change. Lower distances are better.

    Pairing by seed cancels the noise that two runs share. Where they share little, pooling is more precise.
    """
    changes = np.subtract(variant, baseline)
    change = float(changes.mean())
    result = {
        "verdict": "within noise",
        "change": change,
        "uncertainty": None,
        "identical": not changes.any(),
    }
    if len(changes) == 1:
        return result
    quantile = (1 + CONFIDENCE) / 2
    paired = scipy.stats.t.ppf(quantile, len(changes) - 1) * scipy.stats.sem(changes)
    errors = scipy.stats.sem([baseline, variant], axis=1)
    pooled = scipy.stats.t.ppf(quantile, 2 * len(changes) - 2) * np.hypot(*errors)
    margin = max(min(paired, pooled), LEAST_CHANGE * np.mean(baseline))
    word = "better" if change < -margin else "worse" if change > margin else "within noise"
    return result | {"verdict": word, "uncertainty": margin}


def summary(seeds: list[Trial], distances: list[float]) -> dict[str, Any]:
    last = [trial.metrics()[-1] for trial in seeds]
    losses = [record["validation_loss"] for record in last if "validation_loss" in record]
    times = [result["step_seconds"] for result in map(Trial.result, seeds) if "step_seconds" in result]
    return {
        "distances": distances,
        "steps": last[0]["step"],
        "seconds": last[0]["step"] * np.median(times) if times else None,
        "validation_loss": np.mean(losses) if losses else None,
        "runs": [trial.run for trial in seeds],
    }


def table(results: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for name, result in results.items():
        row = {"variant": re.sub(r"([\\`*_<>[\]|&~$])", r"\\\1", " ".join(name.split()))}
        if "distances" in result:
            row["steps"] = result["steps"]
            row["training"] = f"{result['seconds']:.0f} s" if result["seconds"] else ""
            row["validation loss"] = f"{result['validation_loss']:.3f}" if result["validation_loss"] else ""
            row["distance"] = mean_std(result["distances"], 1)
        row["change"] = ""
        if "change" in result:
            row["change"] = f"{result['change']:+.1f}"
        if result.get("uncertainty"):
            row["change"] += f" ± {result['uncertainty']:.1f}"
        row["verdict"] = result.get("verdict", "")
        if "diverged" in result:
            row["verdict"] += ": it diverged"
        if result.get("identical"):
            row["verdict"] = "the same pictures: the change did not act. Does a flag override it?"
        rows.append(row)
    return rows


def draw(trials: dict[str, list[Trial]], distances: dict[str, list[float]], size: int, out: Path) -> None:
    rows = []
    for name, (first, *_) in trials.items():
        images = Images(first.samples / "images")
        rows.append((name, images.read(spread(len(images), SHOWN), size)[1]))
    save_sheet(out / "grids.png", rows)
    with plot(out / "curves.png", 1, 3, panel=(4, 3.2)) as axes:
        for index, (name, seeds) in enumerate(trials.items()):
            color = f"C{index}"
            for trial in seeds:
                for axis, key in zip(axes, ("loss", "validation_loss"), strict=False):
                    points = [(record["step"], record[key]) for record in trial.metrics() if key in record]
                    axis.plot(*zip(*points, strict=True), ".-", color=color, lw=0.8)
            axes[2].plot(distances[name], [index] * len(seeds), "o", color=color)
            axes[2].annotate(name, (min(distances[name]), index - 0.2), color=color, parse_math=False)
        axes[0].set(xlabel="step", ylabel="the loss that was trained")
        axes[1].set(xlabel="step", ylabel="the paper's loss on held-out images")
        axes[2].set(xlabel="distance of each seed's samples", yticks=[], ylim=(len(trials) - 0.5, -0.8))


def measure(trial: Trial, judge: Judge) -> float:
    path = trial.samples / f"distance-{judge.id}.json"
    if not path.exists():
        images = Images(trial.samples / "images")
        files.write_json(path, judge(images.read(range(len(images)), judge.size)[1]))
    return json.loads(path.read_text())


@exclusive("out")
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps", "seeds", "jobs", "processes")
    require_at_least(2, config, "num")
    variants = parse_variants(config)
    launcher = Launcher(config.jobs, config.processes)
    cache = Cache(config.cache)
    held_out = 0 if config.reference else min(len(cache) // 5, MOST_HELD_OUT)
    new = read_code(run.ROOT)
    old = code_at(config.against) if config.against else new
    if config.against:
        check_edits(old, new, config)

    decoders_to_copy = {}

    @functools.cache
    def keep(decoder: Path) -> Path:
        """Every run is decoded by one copy, whatever is refitted meanwhile."""
        content = decoder.read_bytes()
        copy = config.out / "decoders" / f"{hashlib.sha256(content).hexdigest()[:12]}{decoder.suffix}"
        decoders_to_copy[copy] = content
        return copy

    def plan(name: str, steps: int | None = None) -> list[Trial]:
        code = config.out / "code" / digest(old if name == BASELINE else new)
        return trials_of(name, variants[name], code, config, held_out, keep, steps)

    trials = {name: plan(name) for name in variants}
    if config.reference:
        real = read_reference(config.reference, cache.size)
    else:
        real = held_out_pixels(cache, held_out)
    judge = Judge(real, choose_judge(config.features, trials))
    for code in (old, new):
        freeze(code, config.out / "code" / digest(code))
    freeze({copy.name: content for copy, content in decoders_to_copy.items()}, config.out / "decoders")

    cli.say(f"all train with {config.recipe}\nall sample with {config.sampling}")
    if config.equal == "time":
        seconds = {name: launcher.step_seconds(plan(name, PROBE_STEPS)[0], BASELINE) for name in variants}
        budget = config.steps * (seconds.pop(BASELINE) or 0)
        for name, each in seconds.items():
            if each:  # one that diverged keeps the baseline's length
                trials[name] = plan(name, max(round(budget / each), 1))
    diverged = launcher.run(list(chain(*trials.values())), essential=BASELINE)
    trials = {name: seeds for name, seeds in trials.items() if name not in diverged}

    cli.say(f"judging with {judge.features}")
    distances = {name: [measure(trial, judge) for trial in seeds] for name, seeds in trials.items()}
    results = {name: summary(seeds, distances[name]) for name, seeds in trials.items()}
    for name in list(trials)[1:]:
        results[name] |= verdict(distances[BASELINE], distances[name])
    results |= {name: {"verdict": "worse", "diverged": True} for name in variants if name in diverged}
    draw(trials, distances, cache.size, config.out)
    report(config.out / "compare.md", table(results))
    cli.say(f"Open {config.out / 'grids.png'} and {config.out / 'curves.png'}")
    return {
        BASELINE: results.pop(BASELINE),
        "variants": results,
        "features": judge.features,
        "reference_count": len(real),
        "out": config.out,
    }


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
