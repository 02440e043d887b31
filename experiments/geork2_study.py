"""Our GeoRK2 against Heun and its best plain rival, each form of its geometry, and what it costs.

python experiments/geork2_study.py --ckpt out/demo/run
python experiments/geork2_study.py --cost-of xl
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import LINEAR, Study, StudyConfig, clock, report, synthetic

import geork2
import sample
from model import RiT
from support import cli, devices
from support.checkpoint import Spec

GEORK2 = sample.Settings(solver="geork2", schedule="logsnr_offset")
ADAMS = replace(GEORK2, solver="adams")


@dataclass
class Config(StudyConfig):
    steps: tuple[int, ...] = (7, 11)
    cost_of: str | None = None
    """Measure only time and memory, on random weights of this size at 256 pixels."""
    out: Path = Path("out/geork2")


class Inside(geork2.History):
    """The projection's opposite: the change inside the subspace is damped."""

    def steer(self, slope: Tensor) -> Tensor:
        return slope - self.settings.project * slope @ self.basis @ self.basis.mT


class Weighted(geork2.History):
    """The stronger a direction, the more of its change is kept."""

    def steer(self, slope: Tensor) -> Tensor:
        weights = self.values / (self.values + self.values[:, :1])
        return torch.lerp(
            slope, (slope @ self.basis * weights[:, None]) @ self.basis.mT, self.settings.project
        )


class Unsteered(geork2.History):
    def steer(self, slope: Tensor) -> Tensor:
        return slope


class Leaning(geork2.Forecaster):
    """Inside the subspace, the step itself leans from its midpoint's pass towards the one before."""

    sign = 1

    def run_blocks(self, tokens: Tensor, condition: Tensor, y: Tensor, branches: list[Any]) -> Tensor:
        before = [branch.h if branch.count else None for branch in branches]
        output = super().run_blocks(tokens, condition, y, branches)
        for branch, h, rows in zip(branches, before, output.split(self.batch), strict=True):
            if h is not None:
                rows += self.sign * branch.settings.project * (h - branch.h) @ branch.basis @ branch.basis.mT
        return output


class Overshooting(Leaning):
    sign = -1


FORMS: dict[str, tuple[dict[str, float], dict[str, Any]]] = {  # settings, and what to replace in geork2.py
    "outside dropped": ({"project": 1}, {}),
    "outside damped": ({"project": 0.1}, {}),
    "inside damped": ({"project": 0.1}, {"History": Inside}),
    "weighted by eigenvalue": ({"project": 0.1}, {"History": Weighted}),
    "step weight lower inside": ({"project": 0.03}, {"History": Unsteered, "Forecaster": Leaning}),
    "step weight higher inside": ({"project": 0.03}, {"History": Unsteered, "Forecaster": Overshooting}),
    "metric corrector": ({"correction": 0.1}, {}),
    "rollback": ({"rollback": 1.5}, {}),
}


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


def forms(study: Study, steps: tuple[int, ...]) -> list[dict[str, Any]]:
    """Each form's change of the error, trajectory by trajectory, from forecasting without geometry."""
    rows = {name: {"form": name} for name in FORMS}
    for count in steps:
        plain = study.errors(study.draw(replace(GEORK2, steps=count))[0])
        for name, (options, parts) in FORMS.items():
            with patch.dict(vars(geork2), parts):
                x = study.draw(replace(GEORK2, steps=count, geork2=options))[0]
            change = (study.errors(x) - plain) / plain.mean()
            rows[name][f"{count} steps"] = f"{change.mean():+.1%} ± {margin(change):.1%}"
    return list(rows.values())


def cost(model: RiT, spec: Spec, batch: int) -> list[dict[str, Any]]:
    """The time of a guided run that is not in the blocks."""
    z = sample.initial_noise(range(batch), spec.shape, 0).to(model.labels.device)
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


def main(config: Config) -> dict[str, Any]:
    for count in config.steps:
        replace(GEORK2, steps=count).check()
    if config.cost_of:
        device = devices.setup()
        model, spec = synthetic(config.cost_of, 16, device)
        report(
            config.out / f"cost-{config.cost_of}.md", cost(model, spec, 32 if device.type == "cuda" else 1)
        )
        return {"out": config.out}
    for name, guidance in (("unguided", 1), ("guided", None)):
        study = Study(config, guidance)
        report(config.out / f"rivals-{name}.md", rivals(study, config.steps))
        report(config.out / f"forms-{name}.md", forms(study, config.steps))
    return {"out": config.out}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
