"""Did the idea help? Train a baseline and each variant on the same seeds, and judge their pictures.

python experiments/compare.py --cache out/flowers/cache --against HEAD
python experiments/compare.py --cache out/flowers/cache --variants "muon=--optimizer muon"
"""

import json
import shlex
import sys
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import numpy as np
import scipy
import tyro
from common import RESNET, Judge, mean_std, read_reference, report
from torch import Tensor
from trials import Launcher, Trial, code_at, digest, freeze, read_code

import demo
import sample
import train
from support import batches, cli, decoders, files, provenance, released
from support.cache import Cache
from support.checkpoint import STATE
from support.errors import UserError, require, require_at_least
from support.figures import plot, save_sheet
from support.images import Images, spread
from support.lock import exclusive

BASELINE = "baseline"
CONFIDENCE = 0.95
LEAST_CHANGE = 0.02  # of the distance. A few pairs can agree closely on a change that no one could see
LEAST_HELD_OUT = 4
MOST_HELD_OUT = 500
NOT_RUN = {"encode.py", "decode.py"}
PROBE_STEPS = 40
SHOWN = 10


@dataclass
class Config:
    cache: Path = Path("cache")
    out: Path = Path("out/compare")
    """Comparisons in one folder share their runs."""
    against: str | None = None
    """A git revision, whose code the baseline runs. The variants always run the working tree."""
    variants: tuple[str, ...] = ()
    """Each is "NAME=FLAGS" with flags of train.py, or "NAME=FLAGS | FLAGS" with flags of sample.py too."""
    recipe: str = shlex.join(demo.RECIPE)
    """Flags of train.py for all, written as --recipe='--model xs --batch 64'."""
    sampling: str = "--solver adams --steps 10 --batch 50"
    """Flags of sample.py for all."""
    steps: int = 400
    """Of training, unless the flags give a length."""
    equal: Literal["steps", "time"] = "steps"
    """time gives each variant as many steps as it takes in the baseline's time."""
    seeds: int = 3
    num: int = 500
    """Samples of each run."""
    reference: Path | None = None
    """Real images that are not in the cache. Default: a fifth of the cache's, up to 500, are held out."""
    features: str | None = None
    """The judge, as in fid.py. Default: dinov2-b, or resnet18.a1_in1k if a run trains on dinov2-b."""
    jobs: int = 2
    """Runs at a time. They share the CPU's threads."""
    processes: int = 1
    """Start each run under torchrun with this many."""


def verdict(baseline: list[float], variant: list[float]) -> dict[str, Any]:
    """Student's interval for the mean change, seed by seed. Lower distances are better."""
    changes = np.subtract(variant, baseline)
    change = float(changes.mean())
    if len(changes) == 1:
        return {"verdict": "within noise", "change": change, "uncertainty": None}
    student = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, len(changes) - 1)
    margin = max(student * scipy.stats.sem(changes), LEAST_CHANGE * np.mean(baseline))
    word = "better" if change < -margin else "worse" if change > margin else "within noise"
    return {"verdict": word, "change": change, "uncertainty": margin}


def held_out_pixels(cache: Cache, count: int) -> Tensor:
    """The images that `train.py --held-out count` never trains on."""
    advice = "Pass other real images as --reference"
    rows = batches.split(cache, cache.info["id"], count)[1]
    require(len(rows) >= LEAST_HELD_OUT, f"{cache.folder} has too few images to hold some out. {advice}")
    try:
        images = Images.of_cache(cache.info)
    except UserError as error:
        raise UserError(f"{error}. Put the cache's images back. Or: {advice.lower()}") from error
    encoded = np.delete(np.arange(len(images)), images.indices_of(cache.info["skipped"]))
    found, pixels = cache.find(images.read(encoded[rows[rows < len(encoded)]], cache.size)[1])
    pixels = pixels[np.isin(cache.hashes[found], cache.hashes[rows]).tolist()]
    require(len(pixels) >= 0.8 * len(rows), f"{images.path} has changed since it was encoded. {advice}")
    return pixels


def parse_variants(config: Config) -> dict[str, str]:
    require(config.variants or config.against, 'give --against HEAD, or --variants "NAME=FLAGS"')
    variants = {BASELINE: ""}
    for variant in config.variants or ("working tree=",):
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


def trials_of(flags: str, code: Path, config: Config, held_out: int, steps: int | None = None) -> list[Trial]:
    """One for each seed. What can be refused now is, and not after the baseline has trained."""
    own_training, _, own_sampling = flags.partition("|")
    training = ["--cache", str(config.cache), *words(config.recipe), *words(own_training)]
    sampling = ["--num", str(config.num), *words(config.sampling), *words(own_sampling)]
    asked = tyro.cli(train.Config, args=training, prog="train.py")
    drawn = tyro.cli(sample.Config, args=sampling, prog="sample.py")
    train.check(asked)
    drawn.check()
    require(drawn.num == config.num, "the distance depends on the number of samples: set it with --num")
    require(asked.held_out is None, "every variant holds out the same images: leave --held-out out")
    require(config.equal == "steps" or not asked.epochs, "--equal time needs --steps, not --epochs")
    base = Cache(config.cache)
    cache = Cache(asked.cache)
    same = np.array_equal(cache.hashes, base.hashes) and np.array_equal(cache.labels, base.labels)
    require(same, f"{cache.folder} must hold the same images as {base.folder}, at the same size")
    decoder = drawn.decoder or asked.decoder or cache.folder / decoders.FILE
    decodable = decoder.exists() or (cache.encoder, cache.size) in released.DECODERS
    require(decodable, f"{decoder} does not exist. Fit it with decode.py --cache {cache.folder}")

    training += ["--cache", str(asked.cache.resolve())]
    if not asked.epochs:
        steps = steps or asked.steps or config.steps
        training += ["--steps", str(steps), "--eval-every", str(max(steps // 4, PROBE_STEPS))]
    if held_out:
        training += ["--held-out", str(held_out)]
    source = [Path(asked.init_from), Path(asked.init_from, STATE)] if asked.init_from else []
    inputs = cache.info["id"] + modified(*source)
    seeds = [("--seed", str(asked.seed + offset)) for offset in range(config.seeds)]
    return [Trial(code, (*training, *seed), (*sampling, *seed), inputs, modified(decoder)) for seed in seeds]


def check_edits(old: dict[str, bytes], new: dict[str, bytes], config: Config) -> None:
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    cli.say(f"changed since {config.against}: {', '.join(sorted(changed)) or 'nothing'}")
    if unused := " and ".join(sorted(changed & NOT_RUN)):
        advice = 'Make another cache with it, and pass --variants "NAME=--cache OTHER"'
        require(changed - NOT_RUN or config.variants, f"the edit of {unused} would not run here. {advice}")
        cli.say(f"the edit of {unused} acts only through a cache or decoder that it has made")


def choose_judge(asked: str | None, trials: dict[str, list[Trial]]) -> str:
    encoders = [Cache(Path(seeds[0].flag("--cache"))).encoder.split()[0] for seeds in trials.values()]
    used = {"dinov2-s", *encoders}  # a fitted decoder's losses use the first
    require(asked not in used, f"a loss uses {asked}, so it cannot judge. Choose other --features")
    return asked or (RESNET if "dinov2-b" in used else "dinov2-b")


def measure(trial: Trial, judge: Judge) -> float:
    path = trial.samples / f"distance-{judge.id}.json"
    if not path.exists():
        images = Images(trial.samples / "images")
        files.write_json(path, judge(images.read(range(len(images)), judge.size)[1]))
    return json.loads(path.read_text())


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


def table(results: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for name, result in results.items():
        row = {"variant": name.replace("|", r"\|")}
        if "distances" in result:
            row["steps"] = result["steps"]
            row["training"] = f"{result['seconds']:.0f} s"
            row["validation loss"] = f"{result['validation_loss']:.3f}" if result["validation_loss"] else ""
            row["distance"] = mean_std(result["distances"], 1)
        row["change"] = ""
        if "change" in result:
            row["change"] = f"{result['change']:+.1f} ± {result['uncertainty'] or np.inf:.1f}"
        row["verdict"] = "worse: it diverged" if "diverged" in result else result.get("verdict", "")
        rows.append(row)
    return rows


def summary(seeds: list[Trial], distances: list[float]) -> dict[str, Any]:
    last = [trial.metrics()[-1] for trial in seeds]
    losses = [record["validation_loss"] for record in last if "validation_loss" in record]
    return {
        "distances": distances,
        "steps": last[0]["step"],
        "seconds": last[0]["step"] * np.median([trial.step_seconds() for trial in seeds]),
        "validation_loss": np.mean(losses) if losses else None,
        "runs": [trial.run for trial in seeds],
    }


@exclusive("out")
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps", "seeds", "jobs", "processes")
    require_at_least(2, config, "num")
    variants = parse_variants(config)
    cache = Cache(config.cache)
    held_out = 0 if config.reference else min(len(cache) // 5, MOST_HELD_OUT)
    new = read_code(provenance.ROOT)
    old = code_at(config.against) if config.against else new
    if config.against:
        check_edits(old, new, config)
    codes = {name: config.out / "code" / digest(old if name == BASELINE else new) for name in variants}
    trials = {name: trials_of(flags, codes[name], config, held_out) for name, flags in variants.items()}
    real = (
        read_reference(config.reference, cache.size) if config.reference else held_out_pixels(cache, held_out)
    )
    judge = Judge(real, choose_judge(config.features, trials))
    for code in (old, new):
        freeze(code, config.out / "code" / digest(code))

    launcher = Launcher(config.jobs, config.processes)
    if config.equal == "time":
        probes = {
            name: trials_of(variants[name], codes[name], config, held_out, PROBE_STEPS) for name in variants
        }
        budget = int(trials[BASELINE][0].flag("--steps")) * launcher.step_seconds(probes[BASELINE][0])
        for name in list(variants)[1:]:
            steps = max(round(budget / launcher.step_seconds(probes[name][0])), 1)
            trials[name] = trials_of(variants[name], codes[name], config, held_out, steps)
    failures = launcher.run(list(chain(*trials.values())), essential=trials[BASELINE])
    diverged = [name for name, seeds in trials.items() if failures & {trial.run for trial in seeds}]
    trials = {name: seeds for name, seeds in trials.items() if name not in diverged}

    cli.say(f"judging with {judge.features}")
    distances = {name: [measure(trial, judge) for trial in seeds] for name, seeds in trials.items()}
    results = {name: summary(seeds, distances[name]) for name, seeds in trials.items()}
    for name in list(trials)[1:]:
        results[name] |= verdict(distances[BASELINE], distances[name])
    results |= {name: {"verdict": "worse", "diverged": True} for name in diverged}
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
