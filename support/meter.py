"""The values that a training step logs."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable

import torch
from torch import Tensor

from support.parallel import WORLD, total


class Meter:
    """Named values, summed within a step and averaged over the steps that had them.

    They stay on the device until `means`, since reading one makes the host wait for the GPU.
    """

    def __init__(self, device: torch.device, earlier: Iterable[dict[str, float]] = ()) -> None:
        self.device = device
        self.current: dict[str, list[Tensor]] = defaultdict(list)
        self.steps: list[dict[str, Tensor]] = []
        self.ends: deque[float] = deque(maxlen=1000)  # of the last steps, by the host's clock
        for values in earlier:
            self.add(1, **values)
            self.end_step()
        self.ends.clear()

    def add(self, share: float = 1, **values: Tensor | float) -> None:
        for name, value in values.items():
            self.current[name].append(share * torch.as_tensor(value, device=self.device).detach().float())

    def end_step(self) -> None:
        self.steps.append({name: torch.stack(parts).sum() for name, parts in self.current.items()})
        self.current.clear()
        self.ends.append(time.perf_counter())

    def table(self) -> tuple[list[str], Tensor]:
        """The names, and this process's values, (steps, names)."""
        names = list(dict.fromkeys(name for step in self.steps for name in step))
        zero = torch.zeros((), device=self.device)
        rows = [torch.stack([step.get(name, zero) for name in names]) for step in self.steps]
        return names, torch.stack(rows)

    def means(self) -> dict[str, float]:
        """Over all processes, and over the steps so far."""
        names, table = self.table()
        means = (total(table.mean(dim=0)) / WORLD).tolist()
        shares = [sum(name in step for step in self.steps) / len(self.steps) for name in names]
        return {name: mean / share for name, mean, share in zip(names, means, shares, strict=True)}

    def values(self) -> list[dict[str, float]]:
        """Each step's, over all processes. A new meter takes them as `earlier`."""
        names, table = self.table()
        rows = (total(table) / WORLD).tolist()
        pairs = zip(self.steps, rows, strict=True)
        return [{name: row[names.index(name)] for name in step} for step, row in pairs]
