"""A run's folder while it trains: opening or resuming it, saving, and stopping.

`config` is train.py's. docs/formats.md lists the files.
"""

import copy
import hashlib
import json
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from os.path import abspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from model import RiT
from support import checkpoint, decoders, memory
from support.batches import Split, spare, split
from support.cache import Cache, load_stats
from support.checkpoint import STATE, Checkpoint, Spec
from support.cli import Stop, say
from support.decoders import Decoder
from support.devices import RANK, barrier, total
from support.errors import UserError, reading, require
from support.files import is_ours, is_vacant, locked_for_all, read_metadata, write_json, write_tensors

MOMENTS = "adam."  # starts the name of any optimiser's state in a checkpoint
UNSAVED = ".unsaved.json"  # the flags that began a run, until its first save
LOGGING = ("save_every", "save_minutes", "keep_every", "eval_every", "wandb")
MACHINE = ("out", "micro_batch", "checkpoint_activations", "bf16", "compile", *LOGGING)
# A resume may change these flags. The others hold for a run's life.
ADJUSTABLE = (*MACHINE, "cache", "stats", "decoder", "steps", "epochs", "lr", "guidance", "interval")
NOT_SUPPLIED = ("out", "decoder", "epochs", "compile")  # a run has its own decoder, and its length in steps
ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Plan:
    steps: int
    lr: float
    warmup: int
    decay: bool


class State:
    """Everything that a step changes."""

    def __init__(
        self, start: Checkpoint, optimizers: Optimizer | list[Optimizer], averages: Iterable[str]
    ) -> None:
        self.start = start
        self.model = start.model.eval()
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


class Run:
    split: Split  # from `choose_split`
    state: State  # these three from `begin`
    plan: Plan
    training: dict[str, Any]  # for run.json: the flags as they took effect

    @staticmethod
    @contextmanager
    def open(config: Any) -> Iterator["Run"]:
        with locked_for_all(config.out), ExitStack() as looping:
            yield Run(config, looping)

    def __init__(self, config: Any, looping: ExitStack) -> None:
        """Refuse flags that contradict the folder. `looping` is closed after the last step."""
        self.folder: Path = config.out
        self.config = config
        self.looping = looping
        self.recorded: dict[str, Any] = {}  # the `training` of a run that resumes
        self.decoder: Decoder | None = None  # for previews, in the first process
        self.stop = Stop()
        self.stopping = False  # all processes have agreed to
        self.saver = ThreadPoolExecutor(1)
        self.saving: Future[None] | None = None
        self.saved_at = time.monotonic()
        if is_vacant(self.folder):
            return
        require(is_ours(self.folder / "run.json"), f"{self.folder} holds other files. Choose another --out")
        self.spec, recorded = checkpoint.read_run(self.folder)
        require(recorded, f"{self.folder} holds only weights to sample from. Pass it as --init-from")
        if (self.folder / STATE).exists():
            self.recorded = recorded
            self.config = with_omitted_flags(config, recorded)
            require_same_recipe(self.config, recorded, self.spec)
        else:
            require_same_start(config)

    def reopen(self, cache: Cache) -> Checkpoint | None:
        """The model to resume, whose weights `begin` loads. None if training starts at step 0."""
        if not self.recorded:
            return None
        spec = self.spec
        advice = "Match that, or choose another --out"
        cause = f"{self.folder} was trained with a cache of"
        kind = f"{spec.encoder} at size {spec.size}, not {cache.encoder} at {cache.size}"
        require((spec.encoder, spec.size) == (cache.encoder, cache.size), f"{cause} {kind}. {advice}")
        split = checkpoint.split_of(self.folder, cache)
        if split is None or split.cache_id != cache.info["id"]:
            raise UserError(f"{cause} other images than {cache.folder}. {advice}")
        edited = f"other features than {cache.folder}, as after an edit of the encoder"
        require(cache.has_features(split.stats), f"{cause} {edited}. {advice}")
        return Checkpoint(RiT(spec.shape), spec, load_stats(self.folder), None, split=split)

    def choose_split(self, cache: Cache, earlier: Split | None) -> Split:
        """A run keeps its split for life. For a new one, `earlier` is that of the run that it fine-tunes."""
        self.split = earlier if earlier and self.recorded else split(cache, self.config.held_out, earlier)
        return self.split

    def begin(self, state: State, plan: Plan, cache: Cache) -> None:
        """Load the last save, if there is one, and write all of the run but its weights."""
        self.state = state
        self.plan = plan
        state.start.cache = lambda: cache
        if self.recorded:
            state.unpack(self.folder / STATE)
            useful = state.step < plan.steps or (state.step == plan.steps and plan.lr == self.recorded["lr"])
            advice = "Ask for more, or choose another --out"
            require(useful, f"{self.folder} is already at step {state.step}. {advice}")
        if state.step < plan.steps:
            memory.require_disk(state.spec.shape, self.config.tune, self.folder)
        if self.config.guidance is not None:
            state.spec.guidance = self.config.guidance
        if self.config.interval:
            state.spec.interval = tuple(self.config.interval)
        self.training = self.record(cache)
        own = self.folder if self.recorded else None
        path = self.config.decoder or decoders.first_in(own, cache.folder) or state.start.decoder
        if RANK == 0:
            self.decoder = decoders.read_optional(path, state.spec.encoder, state.spec.size, "previews")
        barrier()  # every process has looked at the folder before anything in it changes
        if RANK == 0:
            if not self.recorded:
                write_json(self.folder / UNSAVED, asdict(self.config))
                (self.folder / decoders.FILE).unlink(missing_ok=True)  # of an attempt that never saved
            # A resume's new rate or length waits for its first save: one that blows up must not be kept.
            if state.step in (0, plan.steps):
                checkpoint.write_run(self.folder, self.averaged(), self.training)
            if self.decoder:
                say(f"decoder: {path or 'the released one'}")
                if path and not (self.recorded and path == self.folder / decoders.FILE):
                    self.decoder.save(self.folder / decoders.FILE, state.spec.encoder)
        self.looping.enter_context(self.stop)  # from here on, a signal makes the step `due`
        self.looping.enter_context(self.saver)

    def record(self, cache: Cache) -> dict[str, Any]:
        code = current_code()
        begun_with = self.recorded.get("code") or [code | {"step": self.state.step}]
        if begun_with[-1]["source"] != code["source"]:
            say(f"warning: {self.folder} was begun with other code. To start afresh, choose another --out")
        least = spare(len(cache)) if self.config.held_out is None else self.config.held_out
        return {
            **self.recorded,
            **asdict(self.config),
            **asdict(self.plan),
            **(self.state.start.flags() if self.config.init_from and not self.recorded else {}),
            "cache_id": cache.info["id"],
            "cache_folder": cache.folder.resolve(),
            "least_held_out": self.recorded.get("least_held_out", 0) if self.recorded else least,
            "code": begun_with,
        }

    def averaged(self) -> Checkpoint:
        """What sampling would load."""
        state = self.state
        return replace(state.start, model=state.averages["ema"], step=state.step, split=self.split)

    def keeps(self, step: int) -> bool:
        return bool(self.config.keep_every) and step % self.config.keep_every == 0

    def scheduled(self, step: int) -> bool:
        return step == self.plan.steps or step % self.config.save_every == 0 or self.keeps(step)

    def due(self, step: int) -> bool:
        """Whether to save now. All processes ask, after every step, and get one answer."""
        if self.saving and self.saving.done():
            self.wait()
        late = time.monotonic() > self.saved_at + 60 * self.config.save_minutes
        signalled = self.stop.received > 0
        signals, late_clocks = total(torch.tensor([signalled, late]).int()).tolist()  # over all processes
        self.stopping = signals > 0
        return self.stopping or late_clocks > 0 or self.scheduled(step)

    def save(self, step: int) -> None:
        if RANK == 0:
            self.wait()
            if self.recorded and self.saving is None:  # a resume's first save
                checkpoint.write_run(self.folder, self.averaged(), self.training)
            if self.keeps(step):
                own = self.decoder if decoders.first_in(self.folder) else None
                checkpoint.export(self.folder / "snapshots" / f"{step:07}", self.averaged(), own)
            self.saving = self.saver.submit(self.write, *self.state.pack())
            if self.state.device.type == "cpu":  # only a GPU's tensors are a copy, safe from the next step
                self.wait()
        self.saved_at = time.monotonic()

    def write(self, tensors: dict[str, Tensor], metadata: object) -> None:
        write_tensors(self.folder / STATE, tensors, metadata)
        (self.folder / UNSAVED).unlink(missing_ok=True)

    def wait(self) -> None:
        if self.saving:
            self.saving.result()  # raises if the disk filled up

    def finish(self) -> None:
        """Wait for the last save. A run that was stopped early exits here."""
        self.looping.close()
        self.wait()
        barrier()
        if self.state.step < self.plan.steps:
            self.stop.exit(self.state.step)


def with_omitted_flags(config: Any, recorded: dict[str, Any]) -> Any:
    """They come from the run. One that it never recorded keeps its default."""
    supplied = {}
    for field in fields(config):
        if field.name in recorded and field.name not in NOT_SUPPLIED and not config.gave(field.name):
            value = recorded[field.name]
            supplied[field.name] = Path(value) if value and "Path" in str(field.type) else value
    supplied["steps"] = recorded["steps"] if config.steps is None and config.epochs is None else config.steps
    if "cache" in supplied and (found := checkpoint.find_cache(recorded)):
        supplied["cache"] = found.folder
    config = copy.copy(config)  # which, unlike `replace`, still knows the flags that were typed
    vars(config).update(supplied)
    return config


def changes(config: Any, free: Sequence[str], *accepted: dict[str, Any]) -> str:
    """Each flag, but for the `free` ones, whose value is in none of these records. The last is quoted."""
    found = []
    for name, value in json.loads(json.dumps(asdict(config), default=str)).items():
        values = [record.get(name, getattr(type(config), name, None)) for record in accepted]
        same_path = isinstance(value, str) and abspath(value) == abspath(str(values[0]))
        if name not in free and value not in values and not same_path:
            found.append(f"{name} {values[-1]}, not {value}")
    return "; ".join(found)


def require_same_recipe(config: Any, recorded: dict[str, Any], spec: Spec) -> None:
    in_effect = recorded | spec.flags() | {"shift": spec.shift}  # what its defaults stood for
    changed = changes(config, ADJUSTABLE, recorded, in_effect)
    require(not changed, f"{config.out} was trained with {changed}. Match that, or choose another --out")


def require_same_start(config: Any) -> None:
    """A run that was stopped before its first save starts again by the same command, and by no other."""
    folder = config.out
    advice = "delete that folder, or choose another --out"
    require((folder / UNSAVED).exists(), f"{folder} has no {STATE}. Put it back if it was moved, {advice}")
    with reading(folder / UNSAVED, "a run's flags"):
        changed = changes(config, MACHINE, json.loads((folder / UNSAVED).read_text()))
    require(not changed, f"{folder} never saved, and was begun with {changed}. Match that, {advice}")


def sources(root: Path) -> list[Path]:
    return sorted([*root.glob("[!.]*.py"), *root.glob("support/**/[!.]*.py")])  # editors' locks are hidden


def current_code() -> dict[str, Any]:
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
