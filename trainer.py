"""One training update: which samples it sees, the gradient, the step, and the two moving averages (Appendix D.2).

Everything random is a function of the seed and the step. So a resumed run needs no generator state, and
accumulation and the number of processes change only rounding.
"""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import flow
import runtime
from checkpoint import Spec
from data import Cache, Stats
from model import RiT, Shape
from optimizer import Optimizer
from runtime import RANK, WORLD

EMA_DECAYS = {"ema": 0.9999, "ema2": 0.9996}
LABEL_DROPOUT, MAX_GRAD_NORM = 0.1, 1.0


class Batch(NamedTuple):
    features: Tensor  # raw, in half precision: half the bytes to move to the GPU
    y: Tensor
    u: Tensor  # uniform draws that become times
    seeds: list[int]  # one for each sample's noise


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def draw(cache: Cache, rows: np.ndarray, step: int, batch: int, micro_batch: int, seed: int) -> list[Batch]:
    """This process's share of one step's batch, cut into micro-batches. Epochs follow each other without a gap."""
    epochs, places = np.divmod(step * batch + np.arange(batch), len(rows))
    chosen = rows[np.concatenate([epoch_order(len(rows), seed, e)[places[epochs == e]] for e in np.unique(epochs)])]
    rng = np.random.default_rng([seed, 1, step])
    y = np.where(rng.random(batch) < LABEL_DROPOUT, len(cache.classes), cache.labels[chosen])
    u, mirrored, seeds = rng.random(batch, np.float32), rng.random(batch) < 0.5, rng.integers(2**62, size=batch)
    mine, pin = np.array_split(np.arange(batch), WORLD)[RANK], torch.cuda.is_available()
    return [
        Batch(
            cache.read(chosen[i], mirrored[i], pin), torch.from_numpy(y[i]), torch.from_numpy(u[i]), seeds[i].tolist()
        )
        for i in np.array_split(mine, math.ceil(len(mine) / micro_batch))
    ]


@dataclass
class Objective:
    spec: Spec
    stats: Stats
    schedule: str = "shifted"
    cls_weight: float = 0.2
    bf16: bool = True

    def __call__(self, net: flow.Net, batch: Batch) -> Tensor:
        device = self.stats.mean.device
        t = flow.training_times(batch.u, self.spec.shift, self.schedule)
        features, y, t = (part.to(device, non_blocking=device.type == "cuda") for part in (batch.features, batch.y, t))
        x = self.stats.standardize(features)
        noise, generator = torch.empty_like(x), torch.Generator(device)
        for row, seed in zip(noise, batch.seeds, strict=True):
            row.normal_(generator=generator.manual_seed(seed))
        with runtime.autocast(device, self.bf16):
            return flow.flow_loss(net, x, y, t, noise, self.cls_weight * self.spec.shape.cls, self.spec.prediction)


class Trainer:
    def __init__(self, model: RiT, objective: Objective, optimizer: Optimizer, compile: bool = False) -> None:
        self.model, self.objective, self.step = model, objective, 0
        self.averages = {name: copy.deepcopy(model).requires_grad_(False) for name in EMA_DECAYS}
        self.parameters = list(model.parameters())
        self.averaged = {name: list(average.parameters()) for name, average in self.averages.items()}
        self.optimizer = optimizer
        if compile:
            model.compile_blocks()
        self.net: Any = model
        if WORLD > 1:
            torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into pieces
            self.net = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def update(self, batches: list[Batch], global_batch: int, lr_share: float) -> Tensor:
        """Returns (loss, gradient norm), left on the device: reading them would make the host wait for the GPU."""
        losses = []
        for batch in batches:
            # Gradients cross the network once, with the last micro-batch. DDP averages them, hence WORLD.
            with self.net.no_sync() if WORLD > 1 and batch is not batches[-1] else nullcontext():
                loss = self.objective(self.net, batch) * (len(batch.y) * WORLD / global_batch)
                loss.backward()
            losses.append(loss.detach())
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
        with runtime.autocast(norm.device, self.objective.bf16):
            self.optimizer.update(lr_share)
        self.step += 1
        with torch.no_grad():
            for name, decay in EMA_DECAYS.items():
                # Not in the paper: without this warm-up, 2,000 steps would average to 82% initial weights.
                weight = 1 - min(decay, self.step / (self.step + 9))
                torch._foreach_lerp_(self.averaged[name], self.parameters, weight)  # type: ignore[arg-type]
        return torch.stack([torch.stack(losses).sum(), norm])

    def state(self) -> dict[str, Tensor]:
        """On the CPU, with names such as raw.labels, ema.labels and adam.labels.exp_avg."""
        state = nn.ModuleDict({"raw": self.model, **self.averages}).state_dict()
        state |= {f"adam.{name}": value for name, value in self.optimizer.tensors().items()}
        return {key: value.cpu() for key, value in state.items()}

    def restore(self, path: Path) -> dict[str, Any]:
        """Load a saved `state`, a part at a time to spare memory. Returns the record that was saved with it."""
        self.step = runtime.read_tensors(path, "none")[1]["step"]  # the metadata alone
        for name, net in {"raw": self.model, **self.averages}.items():
            net.load_state_dict(runtime.read_tensors(path, f"{name}.")[0])
        moments, record = runtime.read_tensors(path, "adam.")
        runtime.require(record["step"] == self.step, f"another job is still saving to {path}. Stop it first")
        self.optimizer.restore(moments)
        return record


def activation_bytes(shape: Shape, bf16: bool, checkpointed: bool) -> int:
    """What one image keeps for the backward pass. The bytes a token and channel are measured on eager blocks."""
    block = 82 if bf16 else 116
    per_value = 4 * shape.depth + block if checkpointed else block * shape.depth
    return (1 + shape.grid**2 + shape.context) * (shape.width * per_value + 32 * shape.channels)


def fitting_micro_batch(model: RiT, device: torch.device, bf16: bool = True) -> int:
    """The largest power of two whose activations should fit beside the weights, averages and optimiser."""
    budget = 2e9
    if device.type == "cuda":
        budget = 0.85 * torch.cuda.mem_get_info(device)[1] - 28 * sum(p.numel() for p in model.parameters())
    images = budget / activation_bytes(model.shape, bf16 and runtime.has_bf16(device), model.checkpoint_activations)
    return 2 ** int(math.log2(max(images, 1)))
