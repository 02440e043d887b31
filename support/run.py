"""A run's folder while it trains: starting it, and when and what to save."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from support import checkpoint, decoders, released
from support.cache import Cache
from support.checkpoint import STATE, Checkpoint
from support.cli import say
from support.files import write_tensors
from support.parallel import RANK, barrier, total
from support.signals import Stop
from support.state import State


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

    def begin(self, cache: Cache, inherited: Path | None) -> decoders.Decoder | None:
        """Write all of the run but its weights. The first process gets the decoder for the previews."""
        spec = self.state.spec
        own = self.folder / decoders.FILE
        candidates = [cache.folder / decoders.FILE, inherited]
        path = self.training["decoder"] or next((path for path in candidates if path and path.exists()), None)
        decoder = released.find_decoder(path, spec.encoder, spec.size, "previews") if RANK == 0 else None
        barrier()  # every process has looked at the folder before anything in it changes
        if RANK == 0:
            # A resume's new rate or length waits for its first save: one that blows up must not be kept.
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

    def save(self, record: dict[str, Any]) -> None:
        state = self.state
        if RANK == 0:
            self.wait()
            self.describe()
            if self.keeps(state.step):
                snapshot = Checkpoint(state.averages["ema"], state.spec, state.stats, None, state.step)
                checkpoint.export(self.folder / "snapshots" / f"{state.step:07}", snapshot, self.decoder)
            self.saving = self.saver.submit(write_tensors, self.folder / STATE, state.tensors(), record)
            if state.device.type == "cpu":  # only a GPU's tensors are a copy, which training cannot change
                self.wait()
        self.saved_at = time.monotonic()

    def wait(self) -> None:
        if self.saving:
            self.saving.result()  # raises if the disk filled up
