"""Watching a run: the metrics file, a fixed-noise validation loss, the loss plot, previews, a copy check."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import flow
from support import copies
from support.batches import MOST_HELD_OUT, Batches, noise_like
from support.classes import synonyms
from support.cli import say
from support.decoders import Decoder
from support.devices import autocast
from support.errors import require
from support.figures import plot, save_sheet
from support.files import atomic
from support.images import spread
from support.parallel import RANK, WORLD
from support.state import State

Sampler = Callable[[list[int], str], Tensor]  # (labels, solver) -> standardised features, from fixed noise
VALIDATION_DRAWS = MOST_HELD_OUT
PREVIEW_IMAGES = 20
PREVIEW_CLASSES = 10
COPY_SAMPLES = 40


@torch.no_grad()
def validation_loss(state: State, batches: Batches, schedule: str, cls_weight: float, bf16: bool) -> float:
    """Of the average that sampling uses, with the same images, times and noise on every call."""
    cache = batches.cache
    cls_weight = cls_weight if state.spec.shape.cls else 0
    rows = batches.held_out if len(batches.held_out) else spread(len(batches.rows), VALIDATION_DRAWS)
    rows = np.resize(rows, VALIDATION_DRAWS)
    u = (torch.from_numpy(np.random.default_rng(0).permutation(len(rows))) + 0.5) / len(rows)
    summed = 0.0
    for part in torch.arange(len(rows)).split(batches.micro_batch):
        chosen = rows[part.numpy()]
        x = state.stats.standardize(cache.read(chosen).to(state.device))
        y = torch.from_numpy(cache.labels[chosen]).to(state.device)
        t = flow.training_times(u[part], state.spec.shift, schedule).to(state.device)
        noise = noise_like(x, part.tolist())
        with autocast(state.device, bf16):
            loss = flow.flow_loss(state.averages["ema"], x, y, t, noise, cls_weight, state.spec.prediction)
        summed += loss.item() * len(part)
    return summed / len(rows)


class Monitor:
    """Every process has one, and only the first one's writes."""

    def __init__(
        self,
        folder: Path,
        state: State,
        batches: Batches,
        validate: Callable[[], float],
        sampler: Sampler,
        decoder: Decoder | None,
    ) -> None:
        self.folder = folder
        self.state = state
        self.batches = batches
        self.validate = validate
        self.sampler = sampler
        self.decoder = decoder.to(state.device) if decoder else None
        self.classes = spread(len(state.spec.classes), PREVIEW_CLASSES)
        self.path = folder / "metrics.jsonl"
        self.records: list[dict[str, float]] = []
        if RANK == 0 and self.path.exists():
            # A killed run may have logged past its checkpoint, or stopped in the middle of a line.
            lines = self.path.read_text().split("\n")[:-1]
            self.records = [record for record in map(json.loads, lines) if record["step"] <= state.step]
            with atomic(self.path) as scratch:
                scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))

    def announce(self, steps: int, lr: float) -> None:
        state = self.state
        batches = self.batches
        parameters = sum(parameter.numel() for parameter in state.model.parameters())
        say(f"{parameters / 1e6:.1f}M parameters on {WORLD} x {state.device.type}")
        images = f"{len(batches.rows)} training images, {len(batches.held_out)} held out"
        say(f"{images}, {len(state.spec.classes)} classes, shift {state.spec.shift:.2f}")
        batch = f"batch {batches.batch} ({batches.micro_batch} at a time)"
        say(f"step {state.step} of {steps}, {batch}, learning rate {lr:.1e}")

    def log(self, means: dict[str, float], evaluate: bool) -> dict[str, float]:
        """A NaN anywhere since the last call shows in the means, on every process, before it can be saved."""
        step = self.state.step
        cause = f"the loss or its gradient became non-finite by step {step}"
        advice = "Nothing of it was saved. Run again with a lower --lr"
        require(math.isfinite(sum(means.values())), f"{cause}. {advice}")
        record = {"step": step, **means, "lr": self.state.optimizer.param_groups[0]["lr"]}
        if RANK == 0:
            if evaluate:
                record["validation_loss"] = self.validate()
            self.records.append(record)
            with open(self.path, "a") as file:
                file.write(json.dumps(record) + "\n")
        return record

    def show(self) -> None:
        if RANK == 0:
            self.plot_loss()
            self.preview()

    def plot_loss(self) -> None:
        curves = [("loss", "-", "training"), ("validation_loss", "o-", "validation (fixed noise)")]
        with plot(self.folder / "loss.png", panel=(6, 3.5)) as (axis,):
            for key, style, label in curves:
                records = [record for record in self.records if key in record]
                axis.plot([r["step"] for r in records], [r[key] for r in records], style, label=label)
            axis.set(xlabel="step", ylabel="loss")
            axis.legend()

    def draw(self, each: int, solver: str) -> Tensor:
        """Raw features of `each` samples of every class that is shown."""
        return self.state.stats.restore(self.sampler(self.classes.repeat(each).tolist(), solver))

    def preview(self) -> None:
        if self.decoder:
            each = min(PREVIEW_IMAGES // len(self.classes), 8)
            rows = self.decoder.pixels(self.draw(each, "heun")).split(each)
            captions = [synonyms(self.state.spec.classes[label])[0] for label in self.classes]
            path = self.folder / "previews" / f"{self.state.step:07}.png"
            save_sheet(path, list(zip(captions, rows, strict=True)))

    def check_copies(self) -> dict[str, float]:
        """Within the previews' classes, so that on ImageNet it reads a hundredth of the cache."""
        if self.decoder is None:
            return {}
        cache = self.batches.cache
        samples = self.draw(COPY_SAMPLES // len(self.classes), "adams").cpu()
        training, held_out = (
            rows[np.isin(cache.labels[rows], self.classes)]
            for rows in (self.batches.rows, self.batches.held_out)
        )
        return copies.check(cache, samples, training, held_out, self.decoder, self.folder / "copies.png")
