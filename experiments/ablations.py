"""The paper's Tables 2 and 3, one change at a time, on the demo's data or any cache. It resumes.

python experiments/ablations.py
"""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import tyro
from common import FASHION_TEST, Judge, Sampler, mean_std, report

import decode
import demo
import encode
import sample
import train
from support import cli, decoders, errors, files, released
from support.cache import Cache
from support.checkpoint import STATE
from support.images import Images

ABLATIONS = {
    "default": "",
    "v-prediction": "--prediction v",
    "no standardisation": "--no-standardize",
    "logit-normal times": "--schedule logit_normal",
    "CLS weight 0": "--cls-weight 0",
    "CLS weight 0.4": "--cls-weight 0.4",
    "no CLS token": "--no-cls",
    "DINOv2-B": "",
}
REFERENCES = "real", "reconstructed"


@dataclass
class Config:
    cache: Path | None = None
    """Default: the demo's images are encoded with both encoders."""
    base_cache: Path | None = None
    """The same images through dinov2-b. With --cache alone, that row is left out."""
    reference: Path | None = None
    """Held-out real images. Needed with --cache."""
    recipe: str = shlex.join([*demo.RECIPE, "--steps", "400"])
    """Flags for train.py, written as --recipe='--epochs 80'."""
    seeds: int = 3
    num: int = 500
    steps: int = 10
    """Heun steps, without guidance."""
    processes: int = 1
    """Train each run under torchrun with this many."""
    out: Path = Path("out/ablations")


def demo_cache(encoder: str, out: Path) -> Path:
    cache = out / f"cache-{encoder}"
    demo.stage(
        encode, "--images", demo.IMAGES, "--out", cache, "--size", 64, "--no-flip", "--encoder", encoder
    )
    if not (cache / decoders.FILE).exists():
        demo.stage(decode, "--cache", cache, "--steps", 800)
    return cache


def check_cache(folder: Path, encoder: str | None = None) -> None:
    """Fail now, not after the first run has trained."""
    cache = Cache(folder)
    errors.require(
        encoder in (None, cache.encoder), f"{folder} holds {cache.encoder} features, not {encoder}"
    )
    decodable = (folder / decoders.FILE).exists() or (cache.encoder, cache.size) in released.DECODERS
    errors.require(decodable, f"{folder} has no decoder. Fit one with decode.py --cache {folder}")


def fit(run: Path, flags: list[str], processes: int) -> None:
    """train.py would resume with another length or rate, or with flags that the recipe has dropped."""
    asked = tyro.cli(train.Config, args=flags)
    note = run / ".recipe.json"
    recipe = {key: getattr(asked, key) for key in ("steps", "epochs", "lr", *train.FIXED)}
    if (run / STATE).exists():
        with errors.reading(note, "this script's record of a run"):
            changed = [key for key, value in json.loads(note.read_text()).items() if value != recipe[key]]
        errors.require(
            not changed, f"{run} was trained with another --{', --'.join(changed)}. Choose another --out"
        )
    files.write_json(note, recipe)
    if processes == 1:
        demo.stage(train, *flags)
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun.append(f"--nproc_per_node={processes}")
        failed = subprocess.run([*torchrun, "--", train.__file__, *flags], check=False).returncode
        errors.require(not failed, f"training {run} failed: see above")


def scores(
    run: Path, reference: Path, fingerprint: str, config: Config, judges: dict[str, list[Judge]]
) -> dict[str, list[float]]:
    """For each kind of [CLS] noise, a distance to each of REFERENCES. `judges` keeps them by encoder."""
    path = run / "scores.json"
    key = [(run / STATE).stat().st_mtime_ns, fingerprint, config.num, config.steps]
    if not path.exists() or json.loads(path.read_text())["key"] != key:
        sampler = Sampler(str(run))
        found = {}
        if sampler.spec.encoder not in judges:
            judges[sampler.spec.encoder] = [Judge(reference, sampler.spec.size, s) for s in (None, sampler)]
        for noise in ("coupled", "independent")[: 2 if run.name.startswith("default") else 1]:
            settings = sample.Settings(steps=config.steps, guidance=1, coupled=noise == "coupled")
            pixels = sampler.pixels(sampler.draw(settings, config.num)[0])
            found[noise] = [judge(pixels) for judge in judges[sampler.spec.encoder]]
        files.write_json(path, {"key": key, **found})
    return json.loads(path.read_text())


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(1, config, "seeds", "steps", "processes")
    errors.require_at_least(2, config, "num")
    errors.require(
        config.reference or not config.cache, "--cache needs --reference: held-out images of its kind"
    )
    errors.require(config.cache or not config.base_cache, "--base-cache needs --cache")
    reference = config.reference or FASHION_TEST
    small = config.cache
    base = config.base_cache
    fingerprint = Images(reference).fingerprint()
    if small is None:
        small = demo_cache("dinov2-s", config.out)
        base = demo_cache("dinov2-b", config.out)
    check_cache(small)
    if base:
        check_cache(base, "dinov2-b")
    results: dict[str, list[list[float]]] = {}
    judges: dict[str, list[Judge]] = {}
    for seed in range(config.seeds):
        for name, change in ABLATIONS.items():
            if (cache := base if name == "DINOv2-B" else small) is None:
                continue
            run = config.out / f"{name.replace(' ', '-')}-seed{seed}"
            flags = ["--cache", str(cache), "--out", str(run), "--seed", str(seed)]
            fit(run, flags + shlex.split(f"{config.recipe} {change}"), config.processes)
            found = scores(run, reference, fingerprint, config, judges)
            results.setdefault(name, []).append(found["coupled"])
            if "independent" in found:
                results.setdefault("independent CLS noise", []).append(found["independent"])
    rows = [{"variant": name} for name in results]
    for row, distances in zip(rows, results.values(), strict=True):
        for index, kind in enumerate(REFERENCES):
            values = [seed[index] for seed in distances]
            changes = [
                value - default[index] for value, default in zip(values, results["default"], strict=True)
            ]
            row |= {f"to {kind}": mean_std(values, 1), f"change ({kind})": mean_std(changes, 1)}
    report(config.out / "ablations.md", rows)
    return results


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num, or --micro-batch in --recipe")
