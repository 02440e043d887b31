"""Watching a run: its metrics, the validation loss, the guard against blow-ups, and previews."""

import json
import math
import secrets
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import flow
from support import copies
from support.batches import MOST_HELD_OUT, Batches, noise_like, spread
from support.checkpoint import STATE
from support.classes import synonyms
from support.cli import progress, say
from support.devices import RANK, WORLD, autocast, total
from support.errors import UserError, is_out_of_memory, require
from support.figures import plot, save_sheet
from support.files import atomic, require_held
from support.run import Run, State

# (indices, the whole set's labels, solver) to standardised features, from fixed noise
Sampler = Callable[[Sequence[int], list[int], str], Tensor]
METRICS = "metrics.jsonl"
LOG_EVERY = 50
CLS_WEIGHT = 0.2  # the paper's
VALIDATION_DRAWS = MOST_HELD_OUT
GUARD_DRAWS = 16
PREVIEW_IMAGES = 20
PREVIEW_CLASSES = 10
COPY_SAMPLES = 40


class Meter:
    """Named values, summed within a step and averaged over the steps that had them.

    They stay on the device until `means`, since reading one makes the host wait for the GPU.
    """

    def __init__(self) -> None:
        self.current: dict[str, Tensor] = {}
        self.steps: dict[str, list[Tensor]] = defaultdict(list)
        self.ends: deque[float] = deque(maxlen=1000)  # of the last steps, by the host's clock

    def add(self, share: float = 1, **values: Tensor | float) -> None:
        for name, value in values.items():
            self.current[name] = self.current.get(name, 0) + share * torch.as_tensor(value).detach().float()

    def end_step(self) -> None:
        for name, value in self.current.items():
            self.steps[name].append(value)
        self.current.clear()
        self.ends.append(time.perf_counter())

    def means(self) -> dict[str, float]:
        """Over all processes, and over the steps so far."""
        return {name: total(torch.stack(values).mean()).item() / WORLD for name, values in self.steps.items()}


def papers_loss(
    net: flow.Net, x: Tensor, y: Tensor, t: Tensor, noise: Tensor, cls_weight: float, prediction: str
) -> Tensor:
    """Written out again, so that no edit of flow.py changes the measure."""
    z = torch.lerp(noise, x, t[:, None, None])
    left = (1 - t[:, None, None]).clamp_min(0.05)
    velocity = net(z, t, y) if prediction == "v" else (net(z, t, y) - z) / left
    error = (velocity - (x - z) / left).square().mean(dim=(0, 2))  # (1+N,)
    return error[1:].mean() + cls_weight * error[0]


@dataclass
class FixedLoss:
    state: State
    batches: Batches
    trained_cls_weight: float
    bf16: bool

    @torch.no_grad()
    def __call__(self, net: flow.Net, rows: np.ndarray, draws: int, as_trained: bool = False) -> float:
        """The paper's loss. `as_trained`, it reads the output and weighs [CLS] as this run does."""
        state = self.state
        cache = self.batches.cache
        cls_weight = (self.trained_cls_weight if as_trained else CLS_WEIGHT) * state.spec.shape.cls
        rows = np.resize(rows[spread(len(rows), draws)], draws)
        u = (torch.from_numpy(np.random.default_rng(0).permutation(draws)) + 0.5) / draws
        times = torch.sigmoid(-torch.special.ndtri(u) - math.log(state.spec.shift)).clamp(1e-3, 1 - 1e-3)
        prediction = state.spec.prediction

        def velocity(z: Tensor, t: Tensor, y: Tensor) -> Tensor:
            return flow.to_velocity(net(z, t, y), z, t, prediction)

        measured, output = (velocity, "v") if as_trained else (net, prediction)
        summed = 0.0
        for part in torch.arange(draws).split(self.batches.micro_batch):
            chosen = rows[part.numpy()]
            x = state.stats.standardize(cache.read(chosen).to(state.device))
            labels = torch.from_numpy(cache.labels[chosen]).to(state.device)
            y = flow.condition(labels, partial(flow.Real, x, chosen))
            t = times[part].to(state.device)
            noise = noise_like(x, part.tolist())
            with autocast(state.device, self.bf16), torch.compiler.set_stance("force_eager"):
                loss = papers_loss(measured, x, y, t, noise, cls_weight, output)
            summed += loss.item() * len(part)
        return summed / draws


class Guard:
    """Keeps ruined weights from replacing good ones, even while their loss is finite.

    The training loss would not do: it is noisy, and has not seen the last update.
    """

    def __init__(self, loss: FixedLoss) -> None:
        self.loss = loss
        self.nets = [loss.state.model, loss.state.averages["ema"]]
        self.untrained = self.measure(lambda z, t, y: torch.zeros_like(z))
        self.best = [self.measure(net) for net in self.nets]

    def measure(self, net: flow.Net) -> float:
        """Averaged over the processes, so that all decide alike."""
        loss = self.loss(net, self.loss.batches.rows, GUARD_DRAWS, as_trained=True)
        return total(torch.tensor(loss)).item() / WORLD

    def check(self, advice: str) -> None:
        """Ruined means a loss that has risen by half, and is also nearer to no training than to its best."""
        now = [self.measure(net) for net in self.nets]
        for loss, best in zip(now, self.best, strict=True):
            cause = f"the loss blew up from {best:.3g} to {loss:.3g} by step {self.loss.state.step}"
            require(loss <= max(1.5 * best, (best + self.untrained) / 2), f"{cause}. {advice}")
        self.best = list(map(min, now, self.best))


def lower_the_rate(folder: Path) -> str:
    advice = "Nothing of it was saved. Run again with a lower --lr"
    return advice if (folder / STATE).exists() else f"{advice} and another --out"


class Monitor:
    """Every process has one, and only the first one's writes."""

    def __init__(self, run: Run, batches: Batches, sampler: Sampler) -> None:
        self.run = run
        self.folder = run.folder
        self.state = run.state
        self.batches = batches
        self.held_out = run.split.held_out
        self.sampler = sampler
        self.classes = spread(len(self.state.spec.classes), PREVIEW_CLASSES)
        self.meter = Meter()
        self.loss = FixedLoss(self.state, batches, run.config.cls_weight, run.config.bf16)
        self.guard = Guard(self.loss)
        self.records = self.read_metrics()
        self.announce()
        self.wandb: Any = None
        if run.config.wandb and RANK == 0:
            with self.optional("wandb"):
                self.track(run.config.wandb)
        self.bar = run.looping.enter_context(progress("train", run.plan.steps, self.state.step))

    def read_metrics(self) -> list[dict[str, float]]:
        """A killed run may have logged past its checkpoint, or stopped in the middle of a line."""
        path = self.folder / METRICS
        if RANK > 0 or not path.exists():
            return []
        lines = path.read_text().split("\n")[:-1]
        records = [record for record in map(json.loads, lines) if record["step"] <= self.state.step]
        with atomic(path) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in records))
        if not len(self.held_out):  # a stored run may then have a "validation" loss of its training images
            for record in records:
                record.pop("validation_loss", None)
        return records

    def announce(self) -> None:
        spec = self.state.spec
        parameters = sum(parameter.numel() for parameter in self.state.model.parameters())
        say(f"{parameters / 1e6:.1f}M parameters on {WORLD} x {self.state.device.type}")
        images = f"{len(self.batches.rows)} training images, {len(self.held_out)} held out"
        say(f"{images}, {len(spec.classes)} classes, shift {spec.shift:.2f}")
        if not len(self.held_out):
            say("with no image held out, there is no validation loss")
        batch = f"batch {self.batches.batch} ({self.batches.micro_batch} at a time)"
        say(f"step {self.state.step} of {self.run.plan.steps}, {batch}, learning rate {self.run.plan.lr:.1e}")

    def track(self, project: str) -> None:
        """A run that resumes goes on under the same id."""
        import wandb

        identity = self.folder / ".wandb-id"
        if self.state.step == 0 or not identity.exists():
            identity.write_text(secrets.token_hex(8))
        name = self.folder.resolve().name
        self.wandb = wandb.init(
            project=project, dir=self.folder, id=identity.read_text(), name=name, resume="allow"
        )
        self.wandb.config.update(self.run.training, allow_val_change=True)
        self.wandb.define_metric("*", step_metric="step")  # its own count could not go back to a checkpoint

    def summarize(self) -> dict[str, float]:
        """A NaN anywhere since the last log shows in the means, on every process, before it can be saved."""
        means = self.meter.means()
        cause = f"the loss or its gradient became non-finite by step {self.state.step}"
        require(math.isfinite(sum(means.values())), f"{cause}. {lower_the_rate(self.folder)}")
        return {"step": self.state.step, **means, "lr": self.state.optimizers[0].param_groups[0]["lr"]}

    def log(self, step: int) -> None:
        require_held(self.folder)
        self.meter.end_step()
        self.bar.update()
        evaluate = step % self.run.config.eval_every == 0 or step == self.run.plan.steps
        if not (evaluate or step % LOG_EVERY == 0 or self.run.scheduled(step)):
            return
        record = self.summarize()
        self.meter.steps.clear()
        if RANK > 0:
            return
        if evaluate and len(self.held_out):
            averaged = self.state.averages["ema"]  # which sampling uses
            record["validation_loss"] = self.loss(averaged, self.held_out, VALIDATION_DRAWS)
        self.records.append(record)
        with open(self.folder / METRICS, "a") as file:
            file.write(json.dumps(record) + "\n")
        self.bar.set_postfix(loss=f"{record['loss']:.4f}", refresh=False)
        if self.wandb:
            with self.optional("wandb"):
                self.wandb.log(record)

    def check(self) -> None:
        """Refuse ruined weights, before they are saved."""
        self.summarize()
        self.guard.check(lower_the_rate(self.folder))

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Nothing here is worth ending a run for. The decoder is on the device only while it draws."""
        try:
            yield
        except Exception as error:
            say(f"no {what} at step {self.state.step} ({type(error).__name__}: {str(error)[:200]})")
            if (
                what != "wandb"
                and not isinstance(error, (UserError, OSError))
                and not is_out_of_memory(error)
            ):
                say(traceback.format_exc())  # a bug, perhaps in a fork
        if self.run.decoder:
            self.run.decoder.cpu()

    def preview(self, step: int) -> None:
        if step % self.run.config.eval_every == 0 and step < self.run.plan.steps:
            self.show()

    def show(self) -> None:
        if RANK == 0:
            with self.optional("loss plot"):
                self.plot_loss()
            with self.optional("preview"):
                self.save_preview()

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
        assert self.run.decoder
        self.run.decoder.to(self.state.device)
        return torch.cat([self.run.decoder.pixels(part) for part in raw.split(self.batches.micro_batch)])

    def save_preview(self) -> None:
        if self.run.decoder:
            each = min(PREVIEW_IMAGES // len(self.classes), 8)
            rows = self.decode(self.draw(each, "heun")).split(each)
            captions = [synonyms(self.state.spec.classes[label])[0] for label in self.classes]
            path = self.folder / "previews" / f"{self.state.step:07}.png"
            save_sheet(path, list(zip(captions, rows, strict=True)))
            if self.wandb:
                import wandb

                self.wandb.log({"step": self.state.step, "preview": wandb.Image(str(path))})

    def finish(self) -> dict[str, Any]:
        """The last pictures, and the run's result."""
        self.run.finish()
        self.show()
        if self.wandb:
            with self.optional("wandb"):
                self.wandb.finish()
        result: dict[str, Any] = self.records[-1] if self.records else {"step": self.state.step}
        if len(self.meter.ends) > 1:  # the median leaves out compiling, saves and previews
            result["step_seconds"] = float(np.median(np.diff(self.meter.ends)))
            say(f"{1000 * result['step_seconds']:.1f} ms a step")
        with self.optional("copy check"):
            result |= self.check_copies()
        return result | {"out": self.folder}

    def check_copies(self) -> dict[str, float]:
        """Within the previews' classes, so that on ImageNet it reads a hundredth of the cache."""
        if self.run.decoder is None:
            return {}
        cache = self.batches.cache
        samples = self.draw(COPY_SAMPLES // len(self.classes), "adams")
        training = self.batches.rows[np.isin(cache.labels[self.batches.rows], self.classes)]
        held_out = self.held_out[np.isin(cache.labels[self.held_out], self.classes)]
        return copies.check(cache, samples, training, held_out, self.decode, self.folder / "copies.png")
