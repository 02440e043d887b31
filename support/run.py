"""A run's folder while it trains: starting or resuming it, saving, and stopping on a signal."""

import signal
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from model import RiT
from support import checkpoint, decoders, released
from support.cache import Cache, load_stats
from support.checkpoint import STATE, Checkpoint
from support.cli import say
from support.errors import require
from support.files import is_vacant, write_tensors
from support.parallel import RANK, barrier, total
from support.state import State


class Run:
    def __init__(self, folder: Path, save_every: int) -> None:
        """Look at the folder. Writes nothing."""
        ours = is_vacant(folder) or (folder / "run.json").exists()
        require(ours, f"{folder} holds other files. Choose another --out")
        self.folder = folder
        self.save_every = save_every
        self.resuming = (folder / STATE).exists()
        self.stored = checkpoint.read_run(folder)[1] if self.resuming else {}  # the flags that it was given
        exported = self.resuming and not self.stored
        require(not exported, f"{folder} holds only weights to sample from. Pass it as --init-from")
        self.record: dict[str, Any] = {}  # the last that was saved
        self.signalled = False  # this process was asked to stop
        self.stopping = False  # and all have agreed to
        self.saver = ThreadPoolExecutor(1)
        self.saving: Future[None] | None = None

    def reopen(self, cache: Cache, config: object, fixed: Iterable[str]) -> Checkpoint:
        """The stored run without its weights, if the cache and the `fixed` flags are the ones it had."""
        spec = checkpoint.read_run(self.folder)[0]
        changes = []
        for key in fixed:
            before = self.stored.get(key, getattr(type(config), key))  # a flag it lacks had its default
            if before != getattr(config, key):
                changes.append(f"{key} {before}, not {getattr(config, key)}")
        if (spec.encoder, spec.size) != (cache.encoder, cache.size):
            given = f"{cache.encoder} at size {cache.size}"
            changes.append(f"a cache of {spec.encoder} at size {spec.size}, not {given}")
        elif self.stored["cache_id"] != cache.info["id"]:
            changes.append(f"a cache of other images than {cache.folder}")
        advice = "Match that, or choose another --out"
        require(not changes, f"{self.folder} was trained with {'; '.join(changes)}. {advice}")
        return Checkpoint(RiT(spec.shape), spec, load_stats(self.folder), None)

    def restore(self, state: State, steps: int, lr: float) -> None:
        """Load the saved step, if any. A new length or rate that no step would follow is refused."""
        if self.resuming:
            self.record = state.restore(self.folder / STATE)
            useful = state.step < steps or (state.step == steps and lr == self.stored["lr"])
            advice = "Ask for more, or choose another --out"
            require(useful, f"{self.folder} is already at step {state.step}. {advice}")

    def begin(
        self, start: Checkpoint, cache: Cache, training: dict[str, Any], asked: Path | None
    ) -> decoders.Decoder | None:
        """Write all of the run but its weights. The first process gets the decoder for the previews."""
        own = self.folder / decoders.FILE
        candidates = [own if self.resuming else None, cache.folder / decoders.FILE, start.decoder]
        path = asked or next((path for path in candidates if path and path.exists()), None)
        decoder = None
        if RANK == 0:
            decoder = released.find_decoder(path, start.spec.encoder, start.spec.size, "previews")
        barrier()  # every process has looked at the folder before anything in it changes
        if RANK == 0:
            training = training | {"cache_id": cache.info["id"]}
            checkpoint.write_run(self.folder, start.spec, start.stats, training)
            if path is None:
                own.unlink(missing_ok=True)  # from an attempt that never saved
            elif decoder and path != own:
                decoder.save(own, start.spec.encoder)
        return decoder

    @contextmanager
    def training(self, state: State, steps: int) -> Iterator[None]:
        """Inside, SIGTERM makes the next step due for saving, and the last."""
        handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        try:
            with self.saver:
                yield
        finally:
            signal.signal(signal.SIGTERM, handler)
        self.wait()
        barrier()
        if state.step < steps:
            say(f"terminated: saved step {state.step}. The same command resumes")
            sys.exit(128 + signal.SIGTERM)

    def due(self, step: int, steps: int) -> bool:
        """Whether to save now. All processes ask, after every step."""
        if self.saving and self.saving.done():
            self.wait()
        self.stopping = bool(total(torch.tensor(float(self.signalled))))
        return self.stopping or step == steps or step % self.save_every == 0

    def save(self, state: State, record: dict[str, Any]) -> None:
        self.record = record
        if RANK == 0:
            self.wait()
            self.saving = self.saver.submit(write_tensors, self.folder / STATE, state.tensors(), record)
            if state.device.type == "cpu":  # only a GPU's tensors are a copy, which training cannot change
                self.wait()

    def wait(self) -> None:
        if self.saving:
            self.saving.result()  # raises if the disk filled up
