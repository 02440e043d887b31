"""Run folders, and loading any checkpoint: ours, an official file, or the released RiT-XL by name.

docs/formats.md lists a run's files.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import flow
from flow import Stats
from model import SIZES, RiT, Shape
from support import batches, decoders, download, official
from support.batches import Split
from support.cache import Cache, load_stats, save_stats
from support.classes import imagenet
from support.cli import say
from support.devices import first_then_all, gather, uninitialised
from support.errors import UserError, reading, require
from support.files import atomic, is_ours, read_json, read_tensors, require_space, write_json, write_tensors

FORMAT = 1
STATE = "checkpoint.safetensors"  # weights, both averages and the optimiser, replaced as one
SPLIT = "split.safetensors"
NUMBER = ":number"  # ends the name of a value that its optimiser keeps as a Python number
PAPER_GUIDANCE = 3.7
PAPER_INTERVAL = (0.1, 0.98)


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
    interval: tuple[float, float] = PAPER_INTERVAL  # the times between which guidance acts

    def flags(self) -> dict[str, Any]:
        """The training flags that describe this model."""
        sizes = [name for name, size in SIZES.items() if size.items() <= asdict(self.shape).items()]
        model = sizes[0] if sizes else None
        return {"model": model, "prediction": self.prediction, "cls": self.shape.cls}


@dataclass
class Checkpoint:
    model: RiT
    spec: Spec
    stats: Stats
    decoder: Path | None  # None stands for the released one
    step: int | None = None  # of a run's weights
    split: Split | None = None  # the images that they were trained on, if that is known
    cache: Callable[[], Cache | None] = lambda: None  # which holds those, and is looked for only if needed
    fresh: Sequence[str] = ()  # weights of a fine-tune that its source did not have

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def flags(self) -> dict[str, Any]:
        """The training flags that these weights settle."""
        return self.spec.flags() | {"standardize": bool(self.stats.mean.any())}

    def examples(self, indices: Sequence[int], labels: list[int], seed: int) -> flow.Real:
        """A training image of each of these pictures' classes, for a fork's condition."""
        cache = self.cache()
        if cache is None or self.split is None:
            raise UserError("flow.condition asks for real images, but this run's cache is not where it was")
        training = self.split.training
        of_class = {y: training[cache.labels[training] == y] for y in {labels[i] for i in indices}}
        rows = np.array([np.random.default_rng([seed, 1, i]).choice(of_class[labels[i]]) for i in indices])
        return flow.Real(self.stats.standardize(cache.read(rows).to(self.device)), rows)

    def to(self, device: torch.device) -> "Checkpoint":
        return replace(self, model=self.model.to(device), stats=self.stats.to(device))


def default_guidance(classes: list[str]) -> float:
    return PAPER_GUIDANCE if len(classes) == 1000 else 2.0


def write_run(folder: Path, loaded: Checkpoint, training: dict[str, Any]) -> None:
    """All of a run but its weights and its decoder."""
    write_json(folder / "run.json", {"format": FORMAT, "spec": asdict(loaded.spec), "training": training})
    save_stats(folder, loaded.stats)
    if loaded.split:
        loaded.split.save(folder / SPLIT)


def read_run(folder: Path) -> tuple[Spec, dict[str, Any]]:
    """The spec, and the settings it was trained with."""
    advice = f". Try {folder / 'run'}" if (folder / "run/run.json").exists() else ""
    require((folder / "run.json").exists(), f"{folder} is not a run: it has no run.json{advice}")
    info = read_json(folder / "run.json", "a run", FORMAT)
    with reading(folder / "run.json", "a run"):
        shape = Shape(**info["spec"]["shape"])
        interval = tuple(info["spec"].get("interval", PAPER_INTERVAL))
        spec = Spec(**info["spec"] | {"shape": shape, "interval": interval})
        fits = len(spec.classes) == len(set(spec.classes)) == shape.classes
        require(fits, f"{folder}'s run.json must name {shape.classes} different classes, as its weights have")
        return spec, info["training"]


def find_cache(training: dict[str, Any]) -> Cache | None:
    """The cache of a run's images, if it is where the run was told, by the relative or the absolute path."""
    for name in filter(None, (training.get("cache"), training.get("cache_folder"))):
        with suppress(UserError, OSError, KeyError):  # another user's folder may be unreadable
            found = Cache(Path(name))
            if len(found.rows_of(training["cache_id"])):
                return found
    return None


def owner(folder: Path) -> Path:
    """A snapshot's run. Any other folder is its own."""
    parent = folder.resolve().parent
    return parent.parent if parent.name == "snapshots" and is_ours(parent.parent / "run.json") else folder


def decoder_of(folder: Path) -> Path | None:
    """A run's own. Only one that has none takes its cache's."""
    if own := decoders.first_in(folder, owner(folder)):
        return own
    cache = find_cache(read_run(owner(folder))[1])
    if cache is None or not (fitted := decoders.first_in(cache.folder)):
        return None
    split = split_of(folder, cache)
    return fitted if split and cache.has_features(split.stats) else None


def split_of(folder: Path, cache: Cache | None = None) -> Split | None:
    """A run's own. If it stored none, it is worked out again from its cache, unless that is gone."""
    if (folder / SPLIT).exists():
        return Split.load(folder / SPLIT)
    training = read_run(owner(folder))[1]
    recorded = find_cache(training)
    cache = cache or recorded
    if not cache or not len(rows := cache.rows_of(training["cache_id"])):
        return None
    split = batches.split(cache, training.get("least_held_out", 0), rows=rows)
    if len(rows) == len(cache) and training["standardize"] and not training["init_from"]:
        split.stats = load_stats(folder)  # which were the cache's when it began
    elif recorded and len(recorded) == len(cache):
        split.stats = recorded.stats
    source = Path(training["init_from"] or folder)
    is_other_run = is_ours(source / "run.json") and not owner(source).samefile(owner(folder))
    if is_other_run and (older := split_of(source)):
        split.seen = np.union1d(split.seen, older.seen)
    return split


def export(folder: Path, loaded: Checkpoint, decoder: decoders.Decoder | None) -> None:
    """A run with only what sampling needs. No file appears until all are written, and the weights last."""
    with atomic(folder / STATE) as weights:
        staging = weights.parent
        write_run(staging, loaded, training={})
        if decoder:
            decoder.save(staging / decoders.FILE, loaded.spec.encoder)
        write_tensors(weights, loaded.model.state_dict(prefix="ema."), {"step": loaded.step})
        for path in set(staging.iterdir()) - {weights}:
            path.replace(folder / path.name)


def with_classes(source: Checkpoint, classes: list[str]) -> Checkpoint:
    """A known class keeps its embedding. A new one starts near "no class", as far off as trained ones are."""
    weights = source.model.state_dict()
    has_table = len(weights.get("labels", ())) == len(source.spec.classes) + 1  # a fork's may not
    if has_table and "labels" not in source.fresh:
        *trained, no_class = weights["labels"]
        distance = (torch.stack(trained) - no_class).std()
        known = dict(zip(source.spec.classes, trained, strict=True))
        rows = [known.get(name, no_class + distance * torch.randn_like(no_class)) for name in classes]
        weights["labels"] = torch.stack([*rows, no_class])
    shape = replace(source.spec.shape, classes=len(classes))
    guidance = default_guidance(classes)
    spec = replace(source.spec, shape=shape, classes=classes, guidance=guidance, interval=PAPER_INTERVAL)
    model, resized = build(shape, weights, "the source", tuning=True)
    return replace(source, model=model, spec=spec, fresh=[*source.fresh, *resized])


def newest() -> str:
    states = [path for depth in ("*", "*/*") for path in Path("out").glob(f"{depth}/{STATE}")]
    states = [path for path in states if (path.parent / "run.json").exists()]
    if not states:
        say("using rit-xl, since there is no run under out/. `python demo.py` trains a small one instead")
        return "rit-xl"
    name = str(max(states, key=lambda path: path.stat().st_mtime).parent)
    say(f"using {name}, the newest run under out/")
    return name


def blank(shape: Shape) -> RiT:
    with uninitialised():
        return RiT(shape)


def build(shape: Shape, weights: dict[str, Tensor], name: str, tuning: bool = False) -> tuple[RiT, list[str]]:
    """A model that adopts these tensors, and the names of those that lack. Only in `tuning` may any."""
    model = blank(shape)
    needed = {key: value.shape for key, value in model.state_dict().items()}
    fitting = {key: value for key, value in weights.items() if value.shape == needed.get(key)}
    fresh = [key for key in needed if key not in fitting]
    unused = [key for key in weights if key not in needed]
    for keys, cause, effect in ((fresh, "lacks", "start fresh"), (unused, "also has", "are left out")):
        advice = "Use the model.py that it was trained with, or fine-tune it with --init-from"
        require(tuning or not keys, f"{name} {cause} {', '.join(keys[:5])}. {advice}")
        if keys:
            say(f"{len(keys)} weight(s) {effect}: {', '.join(keys)}")
    if fresh:
        model = RiT(shape)
    for key, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = fitting.get(key, tensor.data)  # no copy is made, and tied weights stay tied
    return model.eval(), fresh


def load(name: str, weights: str = "ema", stats: Path | None = None, tuning: bool = False) -> Checkpoint:
    require(weights in official.WEIGHT_SETS, f"'{weights}' is not one of {', '.join(official.WEIGHT_SETS)}")
    if name == "rit-xl":
        return load_official(None, weights, stats, tuning)
    path = Path(name).parent if Path(name).name == STATE else Path(name)
    require(path.exists(), f"{name} does not exist (expected a run, an official .pth or rit-xl)")
    if path.is_file():
        return load_official(path, weights, stats, tuning)
    require(stats is None, "--stats is for official checkpoints. A run holds its own statistics")
    spec, _ = read_run(path)
    require((path / STATE).exists(), f"{path} has no {STATE}: it has not saved yet, or that was moved")
    with reading(path / STATE, "this run's weights"):
        tensors, record = read_tensors(path / STATE, f"{weights}.")
        require(tensors, f"{path} holds no {weights} weights. A run that was saved for sampling has only ema")
        if weights != "ema":  # which alone holds the frozen weights
            tensors |= read_tensors(path / STATE, "ema.", skip=tensors)[0]
        step = record["step"]
    model, fresh = build(spec.shape, tensors, name, tuning)
    loaded = Checkpoint(model, spec, load_stats(path), decoder_of(path), step, fresh=fresh)
    loaded.cache = partial(find_cache, read_run(owner(path))[1])
    with suppress(UserError):  # sampling can do without it
        loaded.split = split_of(path)
    return loaded


def load_together(
    name: str, weights: str = "ema", stats: Path | None = None, tuning: bool = False
) -> Checkpoint:
    """On every process. A run that is training may save between one's reading and another's."""
    work = partial(load, name, weights, stats, tuning)
    loaded = work() if Path(name).is_dir() else first_then_all(work)
    same = len(set(gather(loaded.step))) == 1
    require(same, f"{name} saved new weights while the processes were loading it. Try again")
    return loaded


def load_official(path: Path | None, weights: str, stats_path: Path | None, tuning: bool) -> Checkpoint:
    stats = official.read_stats(stats_path) if stats_path or not path else None  # before a long download
    if stats_path and path is None:
        download.verify(stats_path, official.STATS_SHA256, str(stats_path))
    shape, tensors, flags = official.read_rit(path, weights)
    model, fresh = build(shape, tensors, str(path or "rit-xl"), tuning)
    stats = stats or official.read_stats(None)
    needed = (1 + shape.grid**2, shape.channels)
    mismatch = f"the statistics have shape {tuple(stats.mean.shape)}, but the model needs {needed}"
    require(stats.mean.shape == needed, f"{mismatch}. Pass --stats PATH")
    prediction = flags.get("pred_type", "x")
    require(prediction in ("x", "v"), f"{path} has a pred_type that is neither x nor v")
    return Checkpoint(model, official_spec(shape, prediction), stats, None, fresh=fresh)


def foresee_released(weights: str, decoder: Path | None) -> Spec:
    """What RiT-XL will be. With it, a job refuses now what it would refuse after the download."""
    spec = official_spec(official.XL)
    if missing := official.missing_bytes(weights, decoder is None):
        require_space({download.hub_folder(): missing}, download.MAKE_ROOM)
        if decoder:
            decoders.read(decoder, spec.encoder, spec.size)
    return spec


def official_spec(shape: Shape, prediction: str = "x") -> Spec:
    numbers = [str(y) for y in range(shape.classes)]
    return Spec(
        shape,
        classes=list(imagenet()) if shape.classes == 1000 else numbers,
        encoder=official.encoder_of(shape.channels),
        size=shape.grid * decoders.PATCH,
        shift=flow.shift_for(shape.grid**2, shape.channels),
        prediction=prediction,
    )


def pack(nets: dict[str, nn.Module], optimizers: Sequence[Optimizer], prefix: str) -> dict[str, Tensor]:
    """All that a step changes, on the CPU, under names such as raw.labels and PREFIXlabels.exp_avg.

    The optimisers train the first network, and any others are its averages.
    """
    tensors: dict[str, Tensor] = {}
    for name, net in nets.items():
        shared = frozen(nets, name)
        tensors |= {f"{name}.{key}": value for key, value in net.state_dict().items() if key not in shared}
    for name, parameter in next(iter(nets.values())).named_parameters():
        for optimizer in optimizers:
            for key, value in optimizer.state.get(parameter, {}).items():
                if torch.is_tensor(value):
                    tensors[f"{prefix}{name}.{key}"] = value
                else:
                    tensors[f"{prefix}{name}.{key}{NUMBER}"] = torch.from_numpy(np.array(value))
    return {key: value.cpu() for key, value in tensors.items()}


def frozen(nets: dict[str, nn.Module], name: str) -> dict[str, Tensor]:
    """What this network leaves out of the file. Frozen weights are stored once, for sampling to read."""
    trained = next(iter(nets.values()))
    return {key: p for key, p in trained.named_parameters() if not p.requires_grad and name != "ema"}


def unpack(path: Path, nets: dict[str, nn.Module], optimizers: Sequence[Optimizer], prefix: str) -> None:
    """Load what `pack` gave, a part at a time to spare memory."""
    with reading(path, "a saved step"):
        for name, net in nets.items():
            net.load_state_dict(frozen(nets, name) | read_tensors(path, f"{name}.")[0])
    saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for full_name, value in read_tensors(path, prefix)[0].items():
        name, key = full_name.rsplit(".", 1)
        saved[name][key] = value
    names = {parameter: name for name, parameter in next(iter(nets.values())).named_parameters()}
    for optimizer in optimizers:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states = {i: state_for(p, saved.pop(names[p])) for i, p in enumerate(parameters) if names[p] in saved}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})


def state_for(parameter: Tensor, saved: dict[str, Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for key, value in saved.items():
        if key.endswith(NUMBER):
            state[key.removesuffix(NUMBER)] = value.tolist()
        elif value.shape == parameter.shape:  # a fused kernel needs it laid out in memory as the parameter is
            state[key] = torch.empty_like(parameter).copy_(value)
        else:
            state[key] = value
    return state
