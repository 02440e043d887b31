"""Everything that a training step changes, and how it maps onto a checkpoint's tensors."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from model import RiT
from support.checkpoint import Checkpoint
from support.errors import reading
from support.files import read_tensors
from support.optimizer import Optimizer
from support.parallel import data_parallel


class State:
    def __init__(
        self, start: Checkpoint, optimizer: Optimizer, averages: Iterable[str], compile: bool
    ) -> None:
        self.model = start.model
        self.spec = start.spec
        self.stats = start.stats
        self.device = start.device
        self.optimizer = optimizer
        self.frozen = {name: p for name, p in self.model.named_parameters() if not p.requires_grad}
        self.averages = {name: self.twin() for name in averages}
        self.step = 0  # how many have been taken
        if compile:
            self.model.compile_blocks()
        self.net = data_parallel(self.model)

    def twin(self) -> RiT:
        """A copy of the model that shares its frozen weights."""
        shared = {id(parameter): parameter for parameter in self.frozen.values()}
        return copy.deepcopy(self.model, shared).requires_grad_(False)

    def tensors(self) -> dict[str, Tensor]:
        """On the CPU, with names such as raw.labels, ema.labels and adam.labels.exp_avg."""
        tensors: dict[str, Tensor] = {}
        for name, net in {"raw": self.model, **self.averages}.items():
            left_out = self.left_out(name)
            tensors |= {f"{name}.{k}": value for k, value in net.state_dict().items() if k not in left_out}
        tensors |= {f"adam.{name}": value for name, value in self.optimizer.tensors().items()}
        return {key: value.cpu() for key, value in tensors.items()}

    def left_out(self, name: str) -> Mapping[str, Tensor]:
        """Frozen weights are stored once, with the average that sampling reads."""
        return {} if name == "ema" else self.frozen

    def restore(self, path: Path) -> dict[str, Any]:
        """Load saved `tensors`, a part at a time to spare memory. Returns the record saved with them."""
        with reading(path, "this run's checkpoint"):
            for name, net in {"raw": self.model, **self.averages}.items():
                net.load_state_dict({**self.left_out(name), **read_tensors(path, f"{name}.")[0]})
            moments, record = read_tensors(path, "adam.")
            self.step = record["step"]
            self.optimizer.restore(moments)
        return record
