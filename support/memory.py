"""How many images fit in one training pass. docs/training.md has the table that this gives."""

import math

import torch

from model import RiT, Shape
from support.devices import has_bf16

HOST_BUDGET = 2e9  # bytes of activations, where there is no CUDA card to ask
BYTES_A_PARAMETER = 28  # weights, gradient, two moments, two averages, and casts


def activation_bytes(shape: Shape, bf16: bool, checkpointed: bool) -> int:
    """What one image keeps for the backward pass."""
    block = 82 if bf16 else 116  # for each token and channel, measured on eager blocks
    per_value = 4 * shape.depth + block if checkpointed else block * shape.depth
    return (1 + shape.grid**2 + shape.context) * (shape.width * per_value + 32 * shape.channels)


def fitting_micro_batch(model: RiT, device: torch.device, bf16: bool = True) -> int:
    """The largest power of two whose activations should fit beside the weights, averages and optimiser."""
    budget = HOST_BUDGET
    if device.type == "cuda":
        parameters = sum(parameter.numel() for parameter in model.parameters())
        budget = 0.85 * torch.cuda.mem_get_info(device)[1] - BYTES_A_PARAMETER * parameters
    images = budget / activation_bytes(model.shape, bf16 and has_bf16(device), model.checkpoint_activations)
    return 2 ** int(math.log2(max(images, 1)))
