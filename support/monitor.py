"""Watching a run: the metrics file, the loss plot, previews, and the copy check."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import copies
from support.batches import MOST_HELD_OUT
from support.classes import synonyms
from support.cli import say
from support.decoders import Decoder
from support.errors import require
from support.figures import plot, save_sheet
from support.files import atomic
from support.images import spread
from support.meter import Meter
from support.parallel import RANK, WORLD
from support.tracking import Tracker
from support.validation import FixedLoss, Guard

# (indices, the whole set's labels, solver) to standardised features, from fixed noise
Sampler = Callable[[Sequence[int], list[int], str], Tensor]
VALIDATION_DRAWS = MOST_HELD_OUT
PREVIEW_IMAGES = 20
PREVIEW_CLASSES = 10
COPY_SAMPLES = 40


class Monitor:
    """Every process has one, and only the first one's writes."""

    def __init__(
        self, folder: Path, saved: dict[str, Any], loss: FixedLoss, sampler: Sampler, decoder: Decoder | None
    ) -> None:
        """`saved` is what `record_to_save` gave for the checkpoint that training starts from."""
        self.folder = folder
        self.loss = loss
        self.state = loss.state
        self.batches = loss.batches
        self.sampler = sampler
        self.decoder = decoder
        self.tracker: Tracker | None = None
        self.guard = Guard(loss)
        self.meter = Meter(self.state.device, saved.get("unlogged", []))
        self.classes = spread(len(self.state.spec.classes), PREVIEW_CLASSES)
        self.path = folder / "metrics.jsonl"
        self.last = self.trusted(saved)
        self.records: list[dict[str, float]] = []
        if RANK == 0 and self.path.exists():
            # A killed run may have logged past its checkpoint, or stopped in the middle of a line.
            lines = self.path.read_text().split("\n")[:-1]
            kept = [record for record in map(json.loads, lines) if record["step"] <= self.state.step]
            with atomic(self.path) as scratch:
                scratch.write_text("".join(json.dumps(record) + "\n" for record in kept))
            self.records = list(map(self.trusted, kept))

    def trusted(self, record: dict[str, Any]) -> dict[str, float]:
        """A stored run that holds nothing out may have a "validation" loss of its training images."""
        dropped = ["unlogged"] if len(self.batches.held_out) else ["unlogged", "validation_loss"]
        return {key: value for key, value in record.items() if key not in dropped}

    def announce(self, steps: int, lr: float) -> None:
        parameters = sum(parameter.numel() for parameter in self.state.model.parameters())
        say(f"{parameters / 1e6:.1f}M parameters on {WORLD} x {self.state.device.type}")
        held_out = len(self.batches.held_out)
        images = f"{len(self.batches.rows)} training images, {held_out} held out"
        say(f"{images}, {len(self.state.spec.classes)} classes, shift {self.state.spec.shift:.2f}")
        if not held_out:
            say("with no image held out, there is no validation loss")
        batch = f"batch {self.batches.batch} ({self.batches.micro_batch} at a time)"
        say(f"step {self.state.step} of {steps}, {batch}, learning rate {lr:.1e}")

    def track(self, project: str | None, flags: dict[str, Any]) -> None:
        if project and RANK == 0:
            self.tracker = Tracker(project, self.folder, flags, fresh=self.state.step == 0)

    def summarize(self) -> dict[str, float]:
        """A NaN anywhere since the last log shows in the means, on every process, before it can be saved."""
        means = self.meter.means()
        cause = f"the loss or its gradient became non-finite by step {self.state.step}"
        advice = "Nothing of it was saved. Run again with a lower --lr"
        require(math.isfinite(sum(means.values())), f"{cause}. {advice}")
        return {"step": self.state.step, **means, "lr": self.state.optimizer.param_groups[0]["lr"]}

    def log(self, evaluate: bool) -> None:
        self.last = self.summarize()
        self.meter.steps.clear()
        if RANK == 0:
            if evaluate and len(self.batches.held_out):
                averaged = self.state.averages["ema"]  # which sampling uses
                self.last["validation_loss"] = self.loss(averaged, self.batches.held_out, VALIDATION_DRAWS)
            self.records.append(self.last)
            with open(self.path, "a") as file:
                file.write(json.dumps(self.last) + "\n")
            if self.tracker:
                self.tracker.log(self.last)

    def record_to_save(self) -> dict[str, Any]:
        """Refuses ruined weights. Steps since the last log go along, so an interruption changes no metric."""
        record: dict[str, Any] = self.last
        if self.meter.steps:
            record = self.summarize() | {"unlogged": self.meter.values()}
        self.guard.check()
        return record

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """No picture is worth ending a run for. The decoder is on the device only while it draws."""
        try:
            yield
        except Exception as error:
            say(f"no {what} at step {self.state.step} ({type(error).__name__}: {str(error)[:200]})")
        if self.decoder:
            self.decoder.cpu()

    def show(self) -> None:
        if RANK == 0:
            with self.optional("loss plot"):
                self.plot_loss()
            with self.optional("preview"):
                self.preview()

    def plot_loss(self) -> None:
        curves = [("loss", "-", "training"), ("validation_loss", "o-", "validation (fixed noise)")]
        with plot(self.folder / "loss.png", panel=(6, 3.5)) as (axis,):
            for key, style, label in curves:
                if records := [record for record in self.records if key in record]:
                    axis.plot([r["step"] for r in records], [r[key] for r in records], style, label=label)
            axis.set(xlabel="step", ylabel="loss")
            axis.legend()

    def draw(self, each: int, solver: str) -> Tensor:
        """Raw features of `each` samples of every class that is shown."""
        labels = self.classes.repeat(each).tolist()
        parts = torch.arange(len(labels)).split(self.batches.micro_batch)
        x = torch.cat([self.sampler(part.tolist(), labels, solver) for part in parts])
        return self.state.stats.restore(x).cpu()

    def decode(self, raw: Tensor) -> Tensor:
        assert self.decoder
        self.decoder.to(self.state.device)
        return torch.cat([self.decoder.pixels(part) for part in raw.split(self.batches.micro_batch)])

    def preview(self) -> None:
        if self.decoder:
            each = min(PREVIEW_IMAGES // len(self.classes), 8)
            rows = self.decode(self.draw(each, "heun")).split(each)
            captions = [synonyms(self.state.spec.classes[label])[0] for label in self.classes]
            path = self.folder / "previews" / f"{self.state.step:07}.png"
            save_sheet(path, list(zip(captions, rows, strict=True)))
            if self.tracker:
                self.tracker.show(path, self.state.step)

    def finish(self) -> dict[str, float]:
        """The last pictures, and the run's result."""
        if len(self.meter.ends) > 1:  # the median leaves out compiling, saves and previews
            say(f"{1000 * np.median(np.diff(self.meter.ends)):.1f} ms a step")
        self.show()
        if self.tracker:
            self.tracker.finish()
        with self.optional("copy check"):
            return self.last | self.check_copies()
        return self.last

    def check_copies(self) -> dict[str, float]:
        """Within the previews' classes, so that on ImageNet it reads a hundredth of the cache."""
        if self.decoder is None:
            return {}
        cache = self.batches.cache
        samples = self.draw(COPY_SAMPLES // len(self.classes), "adams")
        training = self.batches.rows[np.isin(cache.labels[self.batches.rows], self.classes)]
        held_out = self.batches.held_out[np.isin(cache.labels[self.batches.held_out], self.classes)]
        return copies.check(cache, samples, training, held_out, self.decode, self.folder / "copies.png")
