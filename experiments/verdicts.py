"""What compare.py makes of its runs' scores: a verdict, a table and two figures."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy
from common import mean_std
from trials import Trial

from support.batches import spread
from support.figures import plot, save_sheet
from support.images import Images

CONFIDENCE = 0.95
LEAST_CHANGE = 0.02  # of the distance. A few pairs can agree closely on a change that no one could see
SHOWN = 10


def verdict(baseline: list[float], variant: list[float]) -> dict[str, Any]:
    """Student's interval for the mean change, seed by seed. Lower distances are better."""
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
    student = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, len(changes) - 1)
    margin = max(student * scipy.stats.sem(changes), LEAST_CHANGE * np.mean(baseline))
    word = "better" if change < -margin else "worse" if change > margin else "within noise"
    return result | {"verdict": word, "uncertainty": margin}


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
