"""What a training job needs of the GPU and the disk. docs/training.md has the table that this gives."""

import math
import shutil
from functools import cache
from pathlib import Path

import torch

from model import Shape
from support.checkpoint import STATE, blank
from support.devices import WORLD, has_bf16
from support.download import hub_folder
from support.errors import require
from support.files import require_space, scratch_folder

HOST_BUDGET = 2e9  # bytes of activations, where there is no CUDA card to ask
CARD_SHARE = 0.85  # the rest is for CUDA itself, fragments, and the decoder while it draws a preview
# Bytes a parameter, by --tune. A frozen one has no gradient, no two moments and no two averages.
ON_THE_CARD = {"all": 27, "light": 6}
ON_THE_DISK = {"all": 20, "light": 4}


@cache
def parameters(shape: Shape) -> int:
    return sum(parameter.numel() for parameter in blank(shape).parameters())


def fixed_bytes(shape: Shape, tune: str) -> int:
    buckets = 4 if WORLD > 1 and tune == "all" else 0  # DDP's copy of the gradients
    return (ON_THE_CARD[tune] + buckets) * parameters(shape)


def image_bytes(shape: Shape, device: torch.device, checkpointed: bool, bf16: bool, compiled: bool) -> int:
    """What one image keeps for the backward pass."""
    block = 116  # for each token and channel, as measured
    if bf16 and has_bf16(device):
        block = 44 if compiled and device.type == "cuda" else 82
    per_value = 4 * shape.depth + block if checkpointed else block * shape.depth
    return (1 + shape.grid**2 + shape.context) * (shape.width * per_value + 32 * shape.channels)


def images_that_fit(fixed: int, each: int, device: torch.device) -> int:
    """The largest power of two. A card that cannot hold one image is refused."""
    budget = HOST_BUDGET
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device).total_memory
        cause = f"training needs at least {(fixed + each) / 1e9:.1f} GB, but the GPU has {card / 1e9:.1f} GB"
        advice = "Pass --checkpoint-activations, with --tune light for a fine-tune, or else a smaller --model"
        require(fixed + each <= card, f"{cause}. {advice}")
        budget = CARD_SHARE * card - fixed
    return 2 ** int(math.log2(max(budget / each, 1)))


def require_disk(shape: Shape, tune: str, out: Path, missing: float = 0) -> None:
    """A save writes the new checkpoint beside the old one. The download may land on the same disk."""
    shutil.rmtree(scratch_folder(out / STATE), ignore_errors=True)  # of a save that was killed
    copies = 1 if (out / STATE).exists() else 2
    wanted: dict[Path, float] = {out: copies * ON_THE_DISK[tune] * parameters(shape)}
    advice = "Free some, or choose another --out"
    if missing:
        wanted[hub_folder()] = missing
        advice += " or HF_HOME. With --tune light, checkpoints are a fifth of the size"
    require_space(wanted, advice)
