"""Watching a run: the metrics file, a fixed-noise validation loss, the loss plot, previews, a copy check."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import copies
import sample
from classes import synonyms
from data import Cache
from decoders import Decoder
from figures import plot, save_sheet
from images import spread
from runtime import atomic
from trainer import Batch, Trainer

HOLD_OUT_EVERY, VALIDATION_DRAWS = 50, 256
PREVIEW_IMAGES, PREVIEW_CLASSES, PREVIEW_STEPS = 20, 10, 10
COPY_SAMPLES = 40


def split(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows: every 50th image of a class is held out, up to 256, so small classes lose none."""
    order = np.argsort(labels, kind="stable")
    place = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])  # within the class
    held_out = order[place % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1]
    held_out = held_out[spread(len(held_out), VALIDATION_DRAWS)]
    return np.delete(np.arange(len(labels)), held_out), held_out


class Monitor:
    def __init__(self, folder: Path, trainer: Trainer, cache: Cache, decoder: Decoder | None, batch: int) -> None:
        self.folder, self.trainer, self.cache, self.decoder, self.batch = folder, trainer, cache, decoder, batch
        self.path = folder / "metrics.jsonl"
        # A killed run may have logged past its checkpoint, or stopped in the middle of a line.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        self.records = [record for record in map(json.loads, lines) if record["step"] <= trainer.step]
        with atomic(self.path) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))

    def log(self, record: dict[str, float], evaluate: bool) -> None:
        if evaluate:
            record["validation_loss"] = self.validation_loss()
        self.records.append(record)
        with open(self.path, "a") as file:
            file.write(json.dumps(record) + "\n")
        if evaluate:
            self.plot_loss()
            self.preview()

    @torch.no_grad()
    def validation_loss(self) -> float:
        """Of the average that sampling uses, with the same images, times and noise on every call."""
        training, held_out = split(self.cache.labels)
        rows = np.resize(held_out if len(held_out) else spread(len(training), VALIDATION_DRAWS), VALIDATION_DRAWS)
        u = (torch.from_numpy(np.random.default_rng(0).permutation(len(rows))) + 0.5) / len(rows)
        total = 0.0
        for part in torch.arange(len(rows)).split(self.batch):
            chosen = rows[part.numpy()]
            batch = Batch(self.cache.read(chosen), torch.from_numpy(self.cache.labels[chosen]), u[part], part.tolist())
            total += self.trainer.objective(self.trainer.averages["ema"], batch).item() * len(part)
        return total / len(rows)

    def plot_loss(self) -> None:
        with plot(self.folder / "loss.png", panel=(6, 3.5)) as (axis,):
            for key, style, label in (("loss", "-", "training"), ("validation_loss", "o-", "validation (fixed noise)")):
                axis.plot(
                    *zip(*[(r["step"], r[key]) for r in self.records if key in r], strict=True), style, label=label
                )
            axis.set(xlabel="step", ylabel="loss")
            axis.legend()

    def draw(self, classes: np.ndarray, each: int, solver: str) -> Tensor:
        """Raw features of `each` samples of every class, from fixed noise."""
        objective = self.trainer.objective
        y = torch.from_numpy(classes).repeat_interleave(each).to(objective.stats.mean.device)
        noise = sample.initial_noise(range(len(y)), objective.spec.shape, seed=0).to(y.device)
        settings = sample.Config(steps=PREVIEW_STEPS, solver=solver, bf16=objective.bf16)
        x, _ = sample.generate(self.trainer.averages["ema"], objective.spec, noise, y, settings)
        return objective.stats.restore(x)

    def preview(self) -> None:
        if self.decoder is None:
            return
        shown = spread(len(self.cache.classes), PREVIEW_CLASSES)
        each = min(PREVIEW_IMAGES // len(shown), 8)
        rows = self.decoder.pixels(self.draw(shown, each, "heun")).split(each)
        captions = [synonyms(self.cache.classes[label])[0] for label in shown]
        save_sheet(self.folder / "previews" / f"{self.trainer.step:07}.png", list(zip(captions, rows, strict=True)))

    def check_copies(self) -> dict[str, float]:
        """Within the previews' classes, so that on ImageNet it reads a hundredth of the cache."""
        if self.decoder is None:
            return {}
        shown = spread(len(self.cache.classes), PREVIEW_CLASSES)
        samples = self.draw(shown, COPY_SAMPLES // len(shown), "adams").cpu()
        training, held_out = (rows[np.isin(self.cache.labels[rows], shown)] for rows in split(self.cache.labels))
        return copies.check(self.cache, samples, training, held_out, self.decoder, self.folder / "copies.png")
