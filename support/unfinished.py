"""A decoder's fit while it lasts: the saved state and the previews in the cache's fit/ folder."""

from pathlib import Path
from typing import Any

from torch import nn

from support.errors import reading, require
from support.files import read_metadata, read_tensors, write_tensors
from support.optimizer import Optimizer


class Unfinished:
    def __init__(self, cache: Path, settings: str, overwrite: bool) -> None:
        """`step` is where the fit goes on from: 0, unless one with these settings was saved."""
        self.path = cache / "fit" / "state.safetensors"
        self.settings = settings
        saved: Any = read_metadata(self.path) if self.path.exists() else {"settings": settings, "step": 0}
        same = saved["settings"] == settings
        advice = f"Match that, or delete {self.path}"
        require(same or overwrite, f"there is an unfinished fit with {saved['settings']}. {advice}")
        self.step = saved["step"] if same else 0

    def preview(self, step: int) -> Path:
        return self.path.with_name(f"{step:07}.png")

    def begin(self, nets: nn.Module, optimizers: dict[str, Optimizer]) -> None:
        """Load what was saved, or else clear an earlier fit's previews."""
        if self.step == 0:
            for stale in self.path.parent.glob("[0-9]" * 7 + ".png"):
                stale.unlink()
            return
        with reading(self.path, "an unfinished fit"):
            nets.load_state_dict(read_tensors(self.path, "nets.")[0])
            for name, optimizer in optimizers.items():
                optimizer.restore(read_tensors(self.path, f"{name}.")[0])

    def save(self, nets: nn.Module, optimizers: dict[str, Optimizer], step: int) -> None:
        tensors = nets.state_dict(prefix="nets.")
        for name, optimizer in optimizers.items():
            tensors |= {f"{name}.{key}": value for key, value in optimizer.tensors().items()}
        write_tensors(self.path, tensors, {"settings": self.settings, "step": step})
