"""GeoRK2's appendix on any checkpoint: the ablation and sweeps (B), the geometry (C), time and memory (D).

python experiments/geork2_study.py --ckpt out/demo/run
python experiments/geork2_study.py --cost-of xl
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import (
    CONVERGED,
    FASHION_TEST,
    LINEAR,
    REUSE,
    Judge,
    Sampler,
    clock,
    mean_std,
    read_reference,
    relative_error,
    report,
    synthetic,
)

import geork2
import sample
from model import RiT
from support import cli, devices, errors
from support.checkpoint import Spec


@dataclass
class Config:
    ckpt: str | None = None
    reference: Path = FASHION_TEST
    """Real images of the kind that the checkpoint draws."""
    num: int = 30
    """Trajectories for each seed."""
    seeds: int = 3
    cost_of: str | None = None
    """Measure only time and memory, on random weights of this size at 256 pixels."""
    out: Path = Path("out/geork2")


def variant(steps: int | None = None, schedule: str = "time_shift", **options: float) -> sample.Settings:
    return sample.Settings(solver="geork2", steps=steps, schedule=schedule, geork2=options)


VARIANTS = {
    "Heun, 25 steps": sample.Settings(),
    "feature reuse": replace(variant(), geork2=REUSE),
    "linear forecast": replace(variant(), geork2=LINEAR),
    "+ damping": variant(project=0, correction=0, rollback=0),
    "+ projection": variant(correction=0, average=0, rollback=0),
    "+ metric corrector": variant(average=0, rollback=0),
    "+ metric average": variant(rollback=0),
    "+ rollback (GeoRK2)": variant(),
    "r = 32": variant(rank=32),
    "r = 128": variant(rank=128),
    "ρ = 0.5": variant(damping=0.5),
    "ρ = 0.95": variant(damping=0.95),
    "λ = 0.02": variant(correction=0.02),
    "λ = 0.2": variant(correction=0.2),
    "warm-up 4, 8 steps": variant(8, warmup=4),
    "N = 2, 21 steps": variant(21, interval=2),
    "power2 grid, 8 steps": variant(8, "power2"),
    "Heun, 25 steps, edm grid": sample.Settings(schedule="edm"),
}


def ablation(sampler: Sampler, config: Config) -> list[dict[str, Any]]:
    judge = Judge(read_reference(config.reference, sampler.spec.size))
    rows = {name: {"variant": name} for name in VARIANTS}
    for label, guidance in (("unguided", 1.0), ("guided", None)):
        seeds = range(config.seeds)
        converged = [
            sampler.draw(replace(CONVERGED, guidance=guidance), config.num, seed)[0] for seed in seeds
        ]
        for name, settings in VARIANTS.items():
            drawn = [sampler.draw(replace(settings, guidance=guidance), config.num, seed) for seed in seeds]
            errors = [relative_error(x, exact) for (x, _, _), exact in zip(drawn, converged, strict=True)]
            rows[name][f"error, {label} (passes)"] = f"{mean_std(errors)} ({drawn[0][1]})"
            if guidance is None:  # over all seeds' pictures together
                rows[name]["Fréchet, guided"] = (
                    f"{judge(sampler.pixels(torch.cat([x for x, _, _ in drawn]))):.1f}"
                )
    floor = {"variant": "converged", "Fréchet, guided": f"{judge(sampler.pixels(torch.cat(converged))):.1f}"}
    return [*rows.values(), floor]


def geometry(sampler: Sampler, config: Config) -> list[dict[str, Any]]:
    """The appendix does not define its measures, so each name here says what is computed."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    layers = sorted(geork2.metric_layers(sampler.spec.shape.depth))
    observe = geork2.History.observe

    def traced(self: geork2.History, t: float, h: Tensor, activations: Sequence[Tensor]) -> None:
        before = dict(vars(self))
        if self.count > 1:
            miss = (self.forecast(t) - h).flatten(1).norm(dim=1) / h.flatten(1).norm(dim=1)
            seen["drift: relative miss of the forecast at the next real pass"].append(miss)
        observe(self, t, h, activations)
        for layer, tokens in zip(layers, activations, strict=True):
            values = torch.linalg.eigvalsh(geork2.covariance([tokens]).cpu())
            share = values[:, -self.basis.shape[-1] :].sum(dim=1) / values.sum(dim=1)
            seen[f"spectral energy of block {layer + 1} in its top r"].append(share)
        if self.count > 2:
            inside = self.direction.square().sum(dim=(1, 2)) / self.slope.square().sum(dim=(1, 2))
            seen["share of the features' change inside the subspace"].append(inside)
            turn = torch.cosine_similarity(self.direction.flatten(1), before["direction"].flatten(1))
            seen["curvature: turn between successive projected changes, radians"].append(
                turn.clamp(-1, 1).acos()
            )
            seen["rollback rate"].append(self.spiked.float())
            if self.basis is not before["basis"]:
                cosines = torch.linalg.svdvals((self.basis.mT @ before["basis"]).cpu()).clamp(max=1)
                seen["subspace angle at a refresh, degrees"].append(cosines.acos().rad2deg().mean(dim=1))

    with patch.object(geork2.History, "observe", traced):
        sampler.draw(variant(), config.num)
    return [
        {"measure": name, "mean": f"{torch.cat(values).mean():.3f}"} for name, values in sorted(seen.items())
    ]


def cost(model: RiT, spec: Spec, batch: int) -> list[dict[str, Any]]:
    """Where one guided GeoRK2 run spends its time, and what it keeps between passes."""
    spent: dict[str, float] = defaultdict(float)
    histories: set[geork2.History] = set()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            if name == "observe":
                histories.add(args[0])
            start = clock()
            result = function(*args)
            spent[name] += clock() - start
            return result

        return wrapper

    device = model.labels.device
    z = sample.initial_noise(range(batch), spec.shape, 0).to(device)
    y = torch.zeros(batch, device=device).long()
    sample.generate(model, spec, z, y, variant(1))  # warm-up
    parts = (
        (geork2, "covariance"),
        (geork2, "top_eigenpairs"),
        (geork2.History, "observe"),
        (geork2.Forecaster, "run_blocks"),
    )
    with ExitStack() as stack:
        for owner, name in parts:
            stack.enter_context(patch.object(owner, name, timed(name, getattr(owner, name))))
        _, passes = timed("all", sample.generate)(model, spec, z, y, variant())
    blocks = spent["run_blocks"] - spent["observe"]
    times = {
        f"the blocks, {passes} real passes": blocks,
        "covariance": spent["covariance"],
        "subspace iteration": spent["top_eigenpairs"],
        "average, projection, corrector, rollback": spent["observe"]
        - spent["covariance"]
        - spent["top_eigenpairs"],
        "forecasts, and every stage's embedding and head": spent["all"] - spent["run_blocks"],
        "all that is not the blocks": spent["all"] - blocks,
    }
    kept = sum(
        value.nbytes for history in histories for value in vars(history).values() if torch.is_tensor(value)
    )
    rows = [
        {"part": name, "cost": f"{s:.3f} s", "of the blocks' time": f"{s / blocks:.1%}"}
        for name, s in times.items()
    ]
    return [*rows, {"part": "state for each picture, both branches", "cost": f"{kept / batch / 1e6:.1f} MB"}]


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(2, config, "num")
    errors.require_at_least(1, config, "seeds")
    if config.cost_of:
        device = devices.setup()
        model, spec = synthetic(config.cost_of, 16, device)
        report(
            config.out / f"cost-{config.cost_of}.md",
            cost(model, spec, 32 if device.type == "cuda" else 1),
        )
    else:
        sampler = Sampler(config.ckpt)
        report(config.out / "ablation.md", ablation(sampler, config))
        report(config.out / "geometry.md", geometry(sampler, config))
        report(config.out / "cost.md", cost(sampler.model, sampler.spec, 16))
    return {"out": config.out}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
