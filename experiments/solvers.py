"""Every solver on every time grid: error and Frechet distance against real passes and wall time.

The counterpart of the RiT paper's Table 4 and Figures 7, 8 and 12.

python experiments/solvers.py --ckpt out/demo/run
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import LINEAR, Study, StudyConfig, report

import sample
from support import cli, errors
from support.figures import plot

RIVALS = {  # the solver, and its steps for a budget of velocity evaluations
    "heun": (sample.Settings(solver="heun"), lambda budget: (budget + 1) // 2),
    "euler": (sample.Settings(solver="euler"), lambda budget: budget),
    "midpoint": (sample.Settings(solver="midpoint"), lambda budget: budget // 2),
    "adams": (sample.Settings(solver="adams"), lambda budget: budget),
    "linear forecast": (sample.Settings(solver="geork2", geork2=LINEAR), lambda budget: budget - 1),
    "geork2": (sample.Settings(solver="geork2"), lambda budget: budget - 1),
}


@dataclass
class Config(StudyConfig):
    guidance: float | None = None
    budgets: tuple[int, ...] = (5, 10, 25)
    """Velocity evaluations. Heun also runs its default of 25 steps."""
    schedules: tuple[str, ...] = tuple(sample.SCHEDULES)
    out: Path = Path("out/solvers")


def draw(rows: list[dict[str, Any]], converged: float, config: Config) -> None:
    panels = ("passes", "error"), ("ms", "error"), ("passes", "frechet"), ("ms", "frechet")
    names = {
        "passes": "real passes",
        "ms": "ms a picture",
        "error": "relative error",
        "frechet": "Fréchet distance",
    }
    with plot(config.out / "solvers.png", len(config.schedules), 4, panel=(2.9, 2.1)) as axes:
        for schedule, strip in zip(config.schedules, axes.reshape(-1, 4), strict=True):
            for axis, top, (x, y) in zip(strip, axes, panels, strict=False):
                axis.sharex(top)
                axis.sharey(top)
                for name in RIVALS:
                    points = [(r[x], r[y]) for r in rows if (r["solver"], r["grid"]) == (name, schedule)]
                    style = {"color": "black", "lw": 1.8} if name == "geork2" else {"lw": 1}
                    axis.plot(*zip(*points, strict=True), ".-", label=name, **style)
                if y == "frechet":
                    axis.axhline(converged, color="grey", ls=":", label="converged")
                axis.set(xlabel=names[x], ylabel=names[y], yscale="log" if y == "error" else "linear")
            strip[0].set_title(schedule, loc="left", fontweight="bold")
        axes[0].figure.legend(*axes[2].get_legend_handles_labels(), loc="outside upper center", ncols=8)


def main(config: Config) -> dict[str, Any]:
    errors.require(min(config.budgets, default=0) >= 2, "--budgets must each be at least 2")
    for schedule in config.schedules:
        sample.Settings(schedule=schedule, guidance=config.guidance).check()
    study = Study(config, config.guidance)
    rows = list[dict[str, Any]]()
    for schedule in config.schedules:
        cli.say(schedule)
        for name, (base, steps_for) in RIVALS.items():
            for steps in [*map(steps_for, config.budgets), *([25] if name == "heun" else [])]:
                x, passes, seconds = study.draw(replace(base, steps=steps, schedule=schedule))
                cost = {
                    "grid": schedule,
                    "solver": name,
                    "steps": steps,
                    "passes": passes,
                    "ms": round(1e3 * seconds, 1),
                }
                error = study.errors(x).mean().item()
                distance = study.distance(x)
                rows.append(cost | {"error": round(error, 4), "frechet": round(distance, 2)})
    floor = study.distance(study.converged)
    report(config.out / "solvers.md", rows)
    draw(rows, floor, config)
    return {"converged_frechet": floor, "rows": len(rows), "out": config.out}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--num")
