"""Run folders, and loading any checkpoint: ours, an official file, or the released RiT-XL by name.

docs/formats.md lists a run's files.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo

import decoders
import download
import flow
import released
from data import Stats
from model import RiT, Shape
from runtime import gather, read_json, read_tensors, reading, require, say, write_json

FORMAT = 1
STATE = "checkpoint.safetensors"  # weights, both averages and the optimiser, replaced as one
PAPER_GUIDANCE = 3.7


@dataclass
class Spec:
    """What sampling has to know beside the weights."""

    shape: Shape
    classes: list[str]
    encoder: str
    size: int
    shift: float
    prediction: str = "x"
    guidance: float = PAPER_GUIDANCE


@dataclass
class Checkpoint:
    model: RiT
    spec: Spec
    stats: Stats
    decoder: Path | None  # None stands for the released one


def write_run(folder: Path, spec: Spec, stats: Stats, training: dict[str, Any]) -> None:
    write_json(folder / "run.json", {"format": FORMAT, "spec": asdict(spec), "training": training})
    stats.save(folder)


def read_run(folder: Path) -> tuple[Spec, dict[str, Any]]:
    """The spec, and the settings it was trained with."""
    require((folder / "run.json").exists(), f"{folder} is not a run: it has no run.json")
    info = read_json(folder / "run.json", "a run", FORMAT)
    with reading(folder / "run.json", "a run"):
        return Spec(**info["spec"] | {"shape": Shape(**info["spec"]["shape"])}), info["training"]


def newest() -> str:
    states = [path for depth in ("*", "*/*") for path in Path("out").glob(f"{depth}/{STATE}")]
    states = [path for path in states if (path.parent / "run.json").exists()]
    name = str(max(states, key=lambda path: path.stat().st_mtime).parent) if states else "rit-xl"
    say(f"using {name}, " + ("the newest run under out/" if states else "since there is no run under out/"))
    return name


def load(name: str, weights: str = "ema", stats: Path | None = None) -> Checkpoint:
    path = Path(name).parent if Path(name).name == STATE else Path(name)
    require(name == "rit-xl" or path.exists(), f"{name} does not exist (expected a run, an official .pth or rit-xl)")
    if name == "rit-xl" or path.is_file():
        return load_official(None if name == "rit-xl" else path, weights, stats)
    require(stats is None, "--stats is for official checkpoints. A run holds its own statistics")
    spec, decoder = read_run(path)[0], path / decoders.FILE
    require((path / STATE).exists(), f"{path} has not saved any weights yet")
    with reading(path / STATE, "this run's weights"):
        tensors, record = read_tensors(path / STATE, f"{weights}.")
        model, step = RiT.from_weights(spec.shape, tensors), record["step"]
    require(len(set(gather(step))) == 1, f"{path} saved new weights while the processes were loading it. Try again")
    return Checkpoint(model, spec, Stats.load(path), decoder if decoder.exists() else None)


def load_official(path: Path | None, weights: str, stats_path: Path | None) -> Checkpoint:
    stats = released.read_stats(stats_path) if stats_path else None  # fail before a long download
    if stats_path and path is None:
        download.verify(stats_path, released.STATS_SHA256, str(stats_path))
    model, flags = released.read_rit(path, weights)
    shape, stats = model.shape, stats or released.read_stats(None)
    needed, given = (1 + shape.grid**2, shape.channels), tuple(stats.mean.shape)
    require(given == needed, f"the statistics have shape {given}, but the model needs {needed}. Pass --stats PATH")
    classes = ImageNetInfo().label_names() if shape.classes == 1000 else [str(y) for y in range(shape.classes)]
    encoder, shift = released.encoder_of(shape.channels), flow.shift_for(shape.grid**2, shape.channels)
    spec = Spec(shape, classes, encoder, shape.grid * decoders.PATCH, shift, flags.get("pred_type", "x"))
    return Checkpoint(model, spec, stats, None)
