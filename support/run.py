"""A run's folder while it trains: opening or resuming it, saving, and stopping."""

import copy
import hashlib
import json
import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from model import RiT
from support import checkpoint, decoders
from support.batches import spare
from support.cache import Cache, load_stats
from support.checkpoint import STATE, Checkpoint
from support.cli import Stop, say
from support.devices import RANK, barrier, total
from support.errors import reading, require
from support.files import is_ours, is_vacant, read_metadata, write_json, write_tensors

MOMENTS = "adam."  # starts the name of any optimiser's state in a checkpoint
UNSAVED = ".unsaved.json"  # the flags that began a run, until its first save
MACHINE = ("out", "micro_batch", "checkpoint_activations", "bf16", "compile")  # none changes what is learnt
MACHINE += ("save_every", "save_minutes", "keep_every", "eval_every", "wandb")
ROOT = Path(__file__).resolve().parents[1]


def sources(root: Path) -> list[Path]:
    return sorted([*root.glob("[!.]*.py"), *root.glob("support/**/[!.]*.py")])  # editors' locks are hidden


def current() -> dict[str, Any]:
    """`source` tells any two edits apart. The others are None outside a git checkout."""
    files = sources(ROOT)
    source = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
    code: dict[str, Any] = {"source": source, "commit": None, "edited": None}
    with suppress(OSError, subprocess.CalledProcessError):
        edited = git("status", "--porcelain", "--", *map(str, files))
        code |= {"commit": git("rev-parse", "HEAD"), "edited": bool(edited)}
    return code


def git(*arguments: str) -> str:
    """Of this checkout, and never of a project in whose folder we are installed."""
    command = ["git", "--no-optional-locks", f"--git-dir={ROOT / '.git'}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


def first_code(recorded: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """The record of the code that began the run. Going on with other code is announced."""
    code = current()
    if recorded and recorded[-1]["source"] != code["source"]:
        say(f"warning: {folder} was begun with other code. To train this code afresh, choose another --out")
    return recorded or [code | {"step": 0}]


class State:
    """Everything that a step changes."""

    def __init__(
        self, start: Checkpoint, optimizers: Optimizer | list[Optimizer], averages: Iterable[str]
    ) -> None:
        self.model = start.model
        self.net: Any = start.model  # what a step calls, which train.py may wrap
        self.spec = start.spec
        self.stats = start.stats
        self.device = start.device
        self.optimizers = [optimizers] if isinstance(optimizers, Optimizer) else optimizers
        self.averages = {name: self.twin() for name in averages}
        self.step = 0  # how many have been taken

    def twin(self) -> RiT:
        """A copy of the model that shares its frozen weights."""
        shared = {id(p): p for p in self.model.parameters() if not p.requires_grad}
        return copy.deepcopy(self.model, shared).requires_grad_(False)

    def pack(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A checkpoint's tensors, and its metadata."""
        tensors = checkpoint.pack({"raw": self.model, **self.averages}, self.optimizers, MOMENTS)
        return tensors, {"step": self.step, "optimizers": [type(one).__name__ for one in self.optimizers]}

    def unpack(self, path: Path) -> None:
        record = read_metadata(path)
        ours = [type(one).__name__ for one in self.optimizers]
        theirs = record.get("optimizers", ["AdamW", "Muon"][: len(ours)])
        cause = f"{path.parent} was trained with {' and '.join(theirs)}, not {' and '.join(ours)}"
        require(ours == theirs, f"{cause}. Choose another --out")
        checkpoint.unpack(path, {"raw": self.model, **self.averages}, self.optimizers, MOMENTS)
        self.step = record["step"]


# The length and rate come from the run by another way, and whether to compile is the machine's business.
NOT_SUPPLIED = ("out", "steps", "epochs", "lr", "compile")


def recorded_flags(folder: Path) -> dict[str, Any]:
    """Those of the run in this folder, whether or not it has saved. Empty if there is none."""
    if is_vacant(folder):
        return {}
    require(is_ours(folder / "run.json"), f"{folder} holds other files. Choose another --out")
    flags = checkpoint.read_run(folder)[1]
    require(flags, f"{folder} holds only weights to sample from. Pass it as --init-from")
    return flags


def stored_flags(folder: Path) -> dict[str, Any]:
    """Those of the run that resumes here. Empty if training starts at step 0."""
    flags = recorded_flags(folder)
    return flags if (folder / STATE).exists() else {}


def with_recorded_flags(defaults: Any, folder: Path) -> Any:
    """A flag that the run never recorded keeps its default."""
    recorded = stored_flags(folder)
    if not recorded:
        return defaults
    names = [field.name for field in fields(defaults) if field.name not in NOT_SUPPLIED]
    flags = {name: recorded[name] for name in names if name in recorded}
    flags["cache"] = checkpoint.find_cache(recorded) or Path(recorded["cache"])
    flags["stats"] = recorded["stats"] and Path(recorded["stats"])
    own = folder / decoders.FILE  # a copy of the one that it was given
    flags["decoder"] = own if recorded["decoder"] and own.exists() else None
    return replace(defaults, **flags)


def as_recorded(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config), default=str))


def same(ours: object, theirs: object) -> bool:
    """A path may be spelt in two ways."""
    if isinstance(ours, str) and isinstance(theirs, str):
        return os.path.abspath(ours) == os.path.abspath(theirs)
    return ours == theirs


def require_same_start(config: Any) -> None:
    """A run that was stopped before its first save starts again by the same command, and by no other."""
    folder = config.out
    advice = "delete that folder, or choose another --out"
    require((folder / UNSAVED).exists(), f"{folder} has no {STATE}. Put it back, {advice}")
    with reading(folder / UNSAVED, "a run's flags"):
        begun = json.loads((folder / UNSAVED).read_text())
    asked = {name: value for name, value in as_recorded(config).items() if name not in MACHINE}
    changes = [f"{n} {begun.get(n)}, not {asked[n]}" for n in asked if not same(asked[n], begun.get(n))]
    require(
        not changes, f"{folder} never saved, and was begun with {'; '.join(changes)}. Match that, {advice}"
    )


def reopen(config: Any, fixed: Iterable[str], cache: Cache) -> Checkpoint:
    """The run at `config.out` without its weights, if the cache and the `fixed` flags agree with it."""
    spec, stored = checkpoint.read_run(config.out)
    changes = []
    for key in fixed:
        given = getattr(config, key)
        before = stored.get(key, getattr(type(config), key))
        actual = spec.flags().get(key, before)  # such as the shift that its default stood for
        if key == "init_from" and given and before and os.path.abspath(given) == os.path.abspath(before):
            continue
        if given not in (before, actual):
            changes.append(f"{key} {actual}, not {given}")
    if (spec.encoder, spec.size) != (cache.encoder, cache.size):
        changes.append(f"a cache of {spec.encoder} at size {spec.size}, not {cache.encoder} at {cache.size}")
    elif not len(cache.rows_of(stored["cache_id"])):
        changes.append(f"a cache of other images than {cache.folder}")
    advice = "Match that, or choose another --out"
    require(not changes, f"{config.out} was trained with {'; '.join(changes)}. {advice}")
    return Checkpoint(RiT(spec.shape), spec, load_stats(config.out), None)


def data_of(stored: dict[str, Any], cache: Cache, held_out: int | None) -> dict[str, Any]:
    """Which images a run trains on. It keeps them, and its split, for life."""
    identity = stored.get("cache_id", cache.info["id"])
    if identity != cache.info["id"]:
        say(f"{cache.folder} has gained images, which this run leaves out. A new one can --init-from it")
    wanted = spare(len(cache)) if held_out is None else held_out
    least = stored.get("least_held_out", 0) if stored else wanted
    return {"cache_id": identity, "cache_folder": cache.folder.resolve(), "least_held_out": least}


def restore(state: State, folder: Path, steps: int, new_rate: bool) -> None:
    """Load the saved step, and return its record. A length or rate that no step would follow is refused."""
    state.unpack(folder / STATE)
    useful = state.step < steps or (state.step == steps and not new_rate)
    require(useful, f"{folder} is already at step {state.step}. Ask for more, or choose another --out")


class Run:
    def __init__(self, folder: Path, state: State, training: dict[str, Any]) -> None:
        """`training` holds the flags as they took effect, for run.json. Writes nothing."""
        self.folder = folder
        self.state = state
        self.training = training
        self.decoder: decoders.Decoder | None = None  # the run's own, if it has one
        self.described = False
        self.stop = Stop()
        self.stopping = False  # all processes have agreed to
        self.saved_at = time.monotonic()
        self.saver = ThreadPoolExecutor(1)
        self.saving: Future[None] | None = None

    def begin(self, cache: Cache, inherited: Path | None, flags: object) -> decoders.Decoder | None:
        """Write all of the run but its weights. The first process gets the decoder for the previews."""
        spec = self.state.spec
        own = self.folder / decoders.FILE
        fitted = decoders.first_in(self.folder if self.state.step else None, cache.folder)
        path = self.training["decoder"] or fitted or inherited
        decoder = decoders.read_optional(path, spec.encoder, spec.size, "previews") if RANK == 0 else None
        barrier()  # every process has looked at the folder before anything in it changes
        if RANK == 0:
            # A resume's new rate or length waits for its first save: one that blows up must not be kept.
            if self.state.step == 0:
                write_json(self.folder / UNSAVED, flags)
            if self.state.step in (0, self.training["steps"]):
                self.describe()
            if path is None:
                own.unlink(missing_ok=True)  # from an attempt that never saved
            elif decoder:
                self.decoder = decoder
                if path != own:
                    decoder.save(own, spec.encoder)
        if decoder:
            say(f"decoder: {path or 'the released one'}")
        return decoder

    def describe(self) -> None:
        if not self.described:
            checkpoint.write_run(self.folder, self.state.spec, self.state.stats, self.training)
            self.described = True

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Inside, a signal makes the step `due` for saving, and sets `stopping`."""
        with self.stop, self.saver:
            yield
        self.wait()
        barrier()
        if self.state.step < self.training["steps"]:
            self.stop.exit(self.state.step)

    def keeps(self, step: int) -> bool:
        return bool(self.training["keep_every"]) and step % self.training["keep_every"] == 0

    def scheduled(self, step: int) -> bool:
        return step == self.training["steps"] or step % self.training["save_every"] == 0 or self.keeps(step)

    def due(self, step: int) -> bool:
        """Whether to save now. All processes ask, after every step, and get one answer."""
        if self.saving and self.saving.done():
            self.wait()
        late = time.monotonic() > self.saved_at + 60 * self.training["save_minutes"]
        signalled = self.stop.received > 0
        signals, late_clocks = total(torch.tensor([signalled, late]).int()).tolist()  # over all processes
        self.stopping = signals > 0
        return self.stopping or late_clocks > 0 or self.scheduled(step)

    def save(self) -> None:
        state = self.state
        if RANK == 0:
            self.wait()
            self.describe()
            if self.keeps(state.step):
                snapshot = Checkpoint(state.averages["ema"], state.spec, state.stats, None, state.step)
                checkpoint.export(self.folder / "snapshots" / f"{state.step:07}", snapshot, self.decoder)
            self.saving = self.saver.submit(self.write, *state.pack())
            if state.device.type == "cpu":  # only a GPU's tensors are a copy, which training cannot change
                self.wait()
        self.saved_at = time.monotonic()

    def write(self, tensors: dict[str, Tensor], metadata: object) -> None:
        write_tensors(self.folder / STATE, tensors, metadata)
        (self.folder / UNSAVED).unlink(missing_ok=True)

    def wait(self) -> None:
        if self.saving:
            self.saving.result()  # raises if the disk filled up
