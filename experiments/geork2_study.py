"""GeoRK2 on any checkpoint: against Heun and Adams, then its appendix (B.1, B.4, C.1 to C.3), or its cost.

python experiments/geork2_study.py --ckpt out/demo/run
python experiments/geork2_study.py --cost-of xl
"""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import LINEAR, Sampler, Study, StudyConfig, clock, report, synthetic

import geork2
import sample
from model import RiT
from support import cli, devices, errors
from support.checkpoint import Spec
from support.figures import plot

Options = dict[str, float]
PAPER: Options = {"project": 1, "correction": 0.1, "damping": 0.85, "rollback": 1.5}
ROWS: dict[str, Options] = {
    "Euclidean RK2": LINEAR,
    "+ damping": LINEAR | {"damping": 0.85},
    "+ projection": PAPER | {"correction": 0, "average": 0, "rollback": 0},
    "+ metric corrector": PAPER | {"average": 0, "rollback": 0},
    "+ metric average": PAPER | {"rollback": 0},
    "+ rollback: the paper's": PAPER,
    "r = 32": PAPER | {"rank": 32},
    "r = 128": PAPER | {"rank": 128},
    "ρ = 0.5": PAPER | {"damping": 0.5},
    "λ = 0.2": PAPER | {"correction": 0.2},
    "our defaults": {},
}
GRID = "logsnr_offset"
GEORK2 = sample.Settings(solver="geork2", schedule=GRID)
ADAMS = replace(GEORK2, solver="adams")
TRACED = 10  # pictures, for the spectrum and the paths
PATHS = 3  # that are drawn


@dataclass
class Config(StudyConfig):
    steps: tuple[int, ...] = (7, 11)
    """GeoRK2's, beside its rivals."""
    passes: int = 12
    """Of each variant in the appendix's ablation."""
    intervals: tuple[int, ...] = (1, 2, 3, 5)
    cost_of: str | None = None
    """Measure only the time, on random weights of this size at 256 pixels."""
    out: Path = Path("out/geork2")


def rivals(study: Study, steps: tuple[int, ...]) -> list[dict[str, Any]]:
    solvers = {"Heun, 25 steps": sample.Settings()}
    for count in steps:
        solvers[f"GeoRK2, {count} steps"] = replace(GEORK2, steps=count)
        solvers[f"linear forecast, {count} steps"] = replace(GEORK2, steps=count, geork2=LINEAR)
        solvers[f"Adams, {count + 1} steps"] = replace(ADAMS, steps=count + 1)
    rows = []
    for name, settings in solvers.items():
        x, passes, seconds = study.draw(settings)
        errors = study.errors(x)
        rows.append(
            {
                "solver": name,
                "passes": passes,
                "error": f"{errors.mean():.3f} ± {margin(errors):.3f}",
                "median": f"{errors.median():.3f}",
                "Fréchet": f"{study.distance(x):.1f}",
                "ms": f"{1e3 * seconds:.1f}",
            }
        )
    return [*rows, {"solver": "converged", "Fréchet": f"{study.distance(study.converged):.1f}"}]


def margin(values: Tensor) -> float:
    """Of their mean: two standard errors."""
    return 2 * values.std().item() / len(values) ** 0.5


def cost(model: RiT, spec: Spec, batch: int) -> list[dict[str, Any]]:
    """The time of a guided run that is not in the blocks."""
    z = sample.initial_noise(range(batch), spec.shape, 0).to(model.positions.device)
    y = z.new_zeros(batch).long()
    marks: list[float] = []
    rows = []
    geometry: dict[str, float] = {"project": 1, "correction": 0.1}
    sample.generate(model, spec, z, y, replace(GEORK2, steps=2, geork2=geometry))  # warm-up
    with (
        model.blocks[0].register_forward_pre_hook(lambda *_: marks.append(-clock())),
        model.blocks[-1].register_forward_hook(lambda *_: marks.append(clock())),
    ):
        for name, options in (("without geometry", {}), ("with geometry", geometry)):
            marks.clear()
            start = clock()
            _, passes = sample.generate(model, spec, z, y, replace(GEORK2, geork2=options))
            extra = (clock() - start) / sum(marks) - 1
            rows.append(
                {"form": name, "passes": passes, "blocks": f"{sum(marks):.3f} s", "the rest": f"{extra:.1%}"}
            )
    return rows


def variant(options: Options, interval: int, passes: int) -> sample.Settings:
    """The first step takes two passes, and after it every N-th takes one."""
    steps = 1 + interval * (passes - 2)
    return sample.Settings(
        solver="geork2", steps=steps, schedule=GRID, geork2=options | {"interval": interval}
    )


def ablation(study: Study, config: Config) -> list[dict[str, Any]]:
    rows = []
    for name, options in ROWS.items():
        row = {"variant": name}
        for interval in config.intervals:
            x = study.draw(variant(options, interval, config.passes))[0]
            row[f"N = {interval}"] = f"{study.errors(x).mean():.3f} ({study.distance(x):.1f})"
        rows.append(row)
    return rows


def activations(sampler: Sampler, settings: sample.Settings) -> Tensor:
    """The patches after each of the metric's blocks, at each real pass: (blocks, passes, B, N, D)."""
    model = sampler.model
    layers = sorted(geork2.metric_layers(model.shape.depth))
    seen: list[Tensor] = []
    with ExitStack() as stack:
        for layer in layers:
            hook = model.blocks[layer].register_forward_hook(lambda _, __, h: seen.append(h.cpu()))
            stack.enter_context(hook)
        sampler.draw(replace(settings, guidance=1), TRACED)
    patches = torch.stack([h[:, -(model.shape.grid**2) :] for h in seen])
    return patches.unflatten(0, (-1, len(layers))).transpose(0, 1)


def spectrum(model: RiT, blocks: Tensor) -> list[dict[str, Any]]:
    rows = []
    share = max(round(model.shape.width * 64 / 1152), 1)  # of the width, as 64 is of the paper's
    for layer, passes in zip(sorted(geork2.metric_layers(model.shape.depth)), blocks, strict=True):
        values = torch.linalg.eigvalsh(geork2.covariance([passes.flatten(0, 1)])).flip(1)
        energy = {
            f"energy in the top {r}": (values[:, :r].sum(1) / values.sum(1)).mean() for r in (64, share)
        }
        rows.append({"block": layer + 1} | {key: f"{value:.1%}" for key, value in energy.items()})
    return rows


def paths(traces: dict[str, Tensor], figure: Path) -> list[dict[str, Any]]:
    """The mean token of one block, in the top three directions of the converged path's metric.

    Each trace is (passes, B, N, D). The appendix does not define its measures, so these are ours.
    """
    basis = torch.linalg.eigh(geork2.covariance(list(traces["converged"]))).eigenvectors[..., -3:].flip(2)
    points = {name: torch.einsum("pbd,bdk->bpk", trace.mean(dim=2), basis) for name, trace in traces.items()}
    with plot(figure, 2, PATHS, panel=(3, 2.2)) as axes:
        for index, axis in enumerate(axes):
            other, picture = divmod(index, PATHS)
            for name, path in points.items():
                style = {"color": "silver", "lw": 4} if name == "converged" else {"marker": ".", "lw": 1}
                axis.plot(path[picture, :, 0], path[picture, :, 1 + other], label=name, **style)
            axis.set(xlabel="direction 1", ylabel=f"direction {2 + other}", xticks=[], yticks=[])
        axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    converged = points.pop("converged")
    length = converged.diff(dim=1).norm(dim=2).sum(dim=1, keepdim=True)
    rows = []
    for name, path in points.items():
        moves = path.diff(dim=1)
        turn = torch.cosine_similarity(moves[:, 1:], moves[:, :-1], dim=2).clamp(-1, 1).acos().mean()
        drift = (torch.cdist(path, converged).amin(dim=2) / length).mean()
        rows.append({"sampler": name, "turn, radians": f"{turn:.2f}", "drift, of the length": f"{drift:.2%}"})
    return rows


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(3, config, "passes")
    errors.require(min(config.intervals, default=0) >= 1, "--intervals must each be at least 1")
    errors.require(min(config.steps, default=0) >= 1, "--steps must each be at least 1")
    if config.cost_of:
        device = devices.setup()
        model, spec = synthetic(config.cost_of, 16, device)
        rows = cost(model, spec, 32 if device.type == "cuda" else 1)
        report(config.out / f"cost-{config.cost_of}.md", rows)
        return {"out": config.out}
    report(config.out / "rivals-guided.md", rivals(Study(config, guidance=None), config.steps))
    study = Study(config, guidance=1)
    report(config.out / "rivals-unguided.md", rivals(study, config.steps))
    sampler = study.sampler
    report(config.out / "ablation.md", ablation(study, config))

    euler = sample.Settings(solver="euler", steps=config.passes, schedule=GRID)
    runs = {
        "converged": replace(euler, solver="adams", steps=50),
        "Euler": euler,
        "Euclidean RK2": variant(LINEAR, 3, config.passes),
        "the paper's GeoRK2": variant(PAPER, 3, config.passes),
    }
    traces = {name: activations(sampler, settings) for name, settings in runs.items()}
    report(config.out / "spectrum.md", spectrum(sampler.model, traces["converged"]))
    middle = {name: blocks[len(blocks) // 2] for name, blocks in traces.items()}
    report(config.out / "paths.md", paths(middle, config.out / "paths.png"))
    return {"converged_frechet": study.distance(study.converged), "out": config.out}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
