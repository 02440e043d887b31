"""What a training job needs of the GPU and the disk. docs/training.md has the table that this gives."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from model import SIZES, RiT, Shape
from support.checkpoint import STATE
from support.devices import has_bf16
from support.errors import UserError, require
from support.files import nearest_existing, scratch_folder

HOST_BUDGET = 2e9  # bytes of activations, where there is no CUDA card to ask
CARD_SHARE = 0.85  # the rest is for CUDA itself, fragments, and the decoder while it draws a preview
# Bytes a parameter, by --tune. A frozen one has no gradient, no two moments and no two averages.
ON_THE_CARD = {"all": 27, "light": 6}
ON_THE_DISK = {"all": 20, "light": 4}


@dataclass(frozen=True)
class Job:
    device: torch.device
    out: Path
    fine_tuning: bool
    tune: str
    checkpointed: bool
    bf16: bool
    compiled: bool

    @staticmethod
    def of(config: Any, device: torch.device) -> "Job":
        """From train.py's flags."""
        flags = config.tune, config.checkpoint_activations, config.bf16, config.compile
        return Job(device, config.out, bool(config.init_from), *flags)

    def fixed_bytes(self, shape: Shape) -> int:
        return ON_THE_CARD[self.tune] * parameters(shape)

    def image_bytes(self, shape: Shape) -> int:
        """What one image keeps for the backward pass."""
        block = 116  # for each token and channel, as measured
        if self.bf16 and has_bf16(self.device):
            block = 44 if self.compiled and self.device.type == "cuda" else 82
        per_value = 4 * shape.depth + block if self.checkpointed else block * shape.depth
        return (1 + shape.grid**2 + shape.context) * (shape.width * per_value + 32 * shape.channels)

    def card_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def micro_batch(self, shape: Shape) -> int:
        """The largest power of two whose activations should fit beside everything else."""
        budget = HOST_BUDGET
        if self.device.type == "cuda":
            budget = CARD_SHARE * self.card_bytes() - self.fixed_bytes(shape)
        return 2 ** int(math.log2(max(budget / self.image_bytes(shape), 1)))

    def least_bytes(self, shape: Shape) -> int:
        return self.fixed_bytes(shape) + self.image_bytes(shape)

    def require_card(self, shape: Shape) -> None:
        if self.device.type != "cuda":
            return
        card = self.card_bytes()
        needed = self.least_bytes(shape)
        if needed > card:
            cause = f"training needs at least {needed / 1e9:.1f} GB, but the GPU has {card / 1e9:.1f} GB"
            raise UserError(f"{cause}. {self.leaner_flags(shape)}")

    def leaner_flags(self, shape: Shape) -> str:
        lean = replace(self, checkpointed=True)
        ways = {"--checkpoint-activations": lean.least_bytes(shape)}
        light = replace(lean, tune="light").least_bytes(shape)
        if (self.out / STATE).exists():  # a run keeps its model and its --tune
            ways[f"A new run with --init-from {self.out} --tune light --checkpoint-activations"] = light
        elif self.fine_tuning:
            ways["--tune light --checkpoint-activations"] = light
        else:
            for name, size in reversed(SIZES.items()):
                ways[f"--model {name}"] = self.least_bytes(replace(shape, **size))
        fitting = [flags for flags, needed in ways.items() if needed <= CARD_SHARE * self.card_bytes()]
        return f"{fitting[0]} would fit" if fitting else "No flag makes it fit"

    def require_disk(self, shape: Shape, download: float = 0) -> None:
        """A save writes the new checkpoint beside the old one. The download may land on the same disk."""
        shutil.rmtree(scratch_folder(self.out / STATE), ignore_errors=True)  # of a save that was killed
        copies = 1 if (self.out / STATE).exists() else 2
        wanted = {self.out: copies * ON_THE_DISK[self.tune] * parameters(shape)}
        advice = "Free some, or choose another --out"
        if download:
            wanted[Path(constants.HF_HUB_CACHE)] = int(download)
            advice += " or HF_HOME"
        if self.fine_tuning and self.tune == "all":
            advice += ". With --tune light, checkpoints are a fifth of the size"
        totals: Counter[int] = Counter()
        for folder, size in wanted.items():
            existing = nearest_existing(folder)
            disk = existing.stat().st_dev
            totals[disk] += size
            free = shutil.disk_usage(existing).free
            cause = f"the job needs {totals[disk] / 1e9:.3g} GB on the disk of {folder}"
            require(totals[disk] <= free, f"{cause}, which has {free / 1e9:.3g} GB free. {advice}")


@cache
def parameters(shape: Shape) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in RiT(shape).parameters())
