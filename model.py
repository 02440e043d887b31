"""RiT: a plain Diffusion Transformer over [CLS] and patch features (Section 3, Appendix D.1).

Shapes: B batch, N patches, C feature width, D model width, H heads, T tokens in a block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

SIZES: dict[str, dict[str, Any]] = {  # s to xl are the official sizes
    "nano": {"depth": 4, "width": 128, "heads": 4, "context": 2, "context_start": 2},
    "xs": {"depth": 8, "width": 256, "heads": 4, "context": 4, "context_start": 3},
    "s": {"depth": 12, "width": 384, "heads": 6, "context": 32, "context_start": 4},
    "b": {"depth": 12, "width": 768, "heads": 12, "context": 32, "context_start": 4},
    "l": {"depth": 24, "width": 1024, "heads": 16, "context": 32, "context_start": 8},
    "xl": {"depth": 28, "width": 1152, "heads": 16, "context": 32, "context_start": 8},
}
TIME_FEATURES = 256
NORM_EPS = 1e-6


@dataclass(frozen=True)
class Shape:
    channels: int  # C
    grid: int  # N = grid * grid
    classes: int  # the label with this number means "no class"
    depth: int
    width: int  # D
    heads: int  # H
    context: int  # how many in-context class tokens join the sequence...
    context_start: int  # ...before this block
    cls: bool = True  # False is Table 3's ablation: the [CLS] slot is ignored and predicted as zero

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise ValueError(f"2D RoPE needs a width divisible by 4 x {self.heads} heads, not {self.width}")


def frequencies(count: int) -> Tensor:
    return 10000 ** -(torch.arange(count, dtype=torch.float64) / count)


def grid_angles(grid: int, count: int) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, times `count` frequencies: (N, count) twice."""
    index = torch.arange(grid * grid)[:, None]
    return index // grid * frequencies(count), index % grid * frequencies(count)


def position_table(grid: int, width: int) -> Tensor:
    """Fixed sines and cosines, (1, 1+N, width), with a zero row for [CLS]."""
    rows, columns = grid_angles(grid, width // 4)
    table = torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], dim=1)
    return F.pad(table, (0, 0, 1, 0))[None].float()


def rope_table(grid: int, head_width: int, unrotated: int) -> Tensor:
    """Cosines and sines, (unrotated + N, 2, 1, head_width). A pair of entries has the angles -a and a."""
    angles = F.pad(torch.cat(grid_angles(grid, head_width // 4), dim=1), (0, 0, unrotated, 0))
    angles = torch.stack([-angles, angles], dim=-1).flatten(1)
    return torch.stack([angles.cos(), angles.sin()], dim=1)[:, :, None].float()


def rotate(h: Tensor, rope: Tensor) -> Tensor:
    """2D RoPE: turn each pair of neighbouring entries by its token's angle. h: (B, T, H, D/H)."""
    cos, sin = rope.unbind(1)
    partners = h.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return h * cos + partners * sin


def linear(inputs: int, outputs: int, std: float | None = None) -> nn.Linear:
    """Xavier-uniform unless `std` is given. Zero makes a branch start switched off."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.bias)
    if std is None:
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.normal_(layer.weight, std=std)
    return layer


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, h, 1 + scale)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = linear(width, 3 * width)
        self.q_norm = nn.RMSNorm(width // heads, NORM_EPS)
        self.k_norm = nn.RMSNorm(width // heads, NORM_EPS)
        self.proj = linear(width, width)

    def project(self, h: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (B, H, T, D/H)."""
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = rotate(self.q_norm(q.float()), rope)
        k = rotate(self.k_norm(k.float()), rope)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, h: Tensor, rope: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(*self.project(h, rope))
        return self.proj(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 8 * width // 3  # as many weights as a plain MLP of 4 D
        self.up = linear(width, 2 * inner)
        self.down = linear(inner, width)

    def forward(self, h: Tensor) -> Tensor:
        gate, value = self.up(h).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    """Attention, then an MLP. Time and class shift, scale and gate both (adaLN-Zero)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(width, NORM_EPS)
        self.attn = Attention(width, heads)
        self.norm2 = nn.RMSNorm(width, NORM_EPS)
        self.mlp = SwiGLU(width)
        self.modulation = linear(width, 6 * width, std=0)

    def forward(self, h: Tensor, condition: Tensor, rope: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition).chunk(6, dim=-1)
        h = torch.addcmul(h, gate1, self.attn(modulate(self.norm1(h), shift1, scale1), rope))
        return torch.addcmul(h, gate2, self.mlp(modulate(self.norm2(h), shift2, scale2)))


class RiT(nn.Module):
    positions: Tensor
    rope: Tensor
    time_frequencies: Tensor

    def __init__(self, shape: Shape, label_std: float = 0.02) -> None:
        super().__init__()
        self.shape = shape
        self.checkpoint_activations = False
        C, D = shape.channels, shape.width
        self.time = nn.Sequential(linear(TIME_FEATURES, D, std=0.02), nn.SiLU(), linear(D, D, std=0.02))
        self.labels = nn.Parameter(torch.empty(shape.classes + 1, D).normal_(std=label_std))
        self.context = nn.Parameter(torch.empty(1, shape.context, D).normal_(std=0.02))
        self.patch_in = linear(C, D)
        self.blocks = nn.ModuleList(Block(D, shape.heads) for _ in range(shape.depth))
        self.norm = nn.RMSNorm(D, NORM_EPS)
        self.modulation = linear(D, 2 * D, std=0)
        self.patch_out = linear(D, C, std=0)
        if shape.cls:
            self.cls_in = linear(C, D)
            self.cls_out = linear(D, C)
        self.register_buffer("positions", position_table(shape.grid, D)[:, 0 if shape.cls else 1 :])
        rope = rope_table(shape.grid, D // shape.heads, unrotated=shape.context + shape.cls)
        self.register_buffer("rope", rope, persistent=False)
        self.register_buffer("time_frequencies", frequencies(TIME_FEATURES // 2).float(), persistent=False)

    def label(self, y: Tensor) -> Tensor:
        """The condition as a vector, (B, D)."""
        return F.embedding(y, self.labels)

    def embed(self, z: Tensor, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, (B, 1+N, D), and the time and class that modulate every block, (B, 1, D)."""
        angles = t[:, None] * self.time_frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1)
        condition = self.time(waves) + self.label(y)
        h = self.patch_in(z[:, 1:])
        if self.shape.cls:
            h = torch.cat([self.cls_in(z[:, :1]), h], dim=1)
        return h + self.positions, F.silu(condition)[:, None]

    def layers(self, h: Tensor, condition: Tensor, y: Tensor) -> Iterator[Tensor]:
        """Run the blocks, yielding each one's output without the in-context tokens."""
        tokens = h.shape[1]
        for index, block in enumerate(self.blocks):
            if index == self.shape.context_start:
                h = torch.cat([self.label(y)[:, None] + self.context, h], dim=1)
            rope = self.rope[-h.shape[1] :]
            if self.checkpoint_activations:
                h = checkpoint(block, h, condition, rope, use_reentrant=False)
            else:
                h = block(h, condition, rope)
            yield h[:, -tokens:]

    def head(self, h: Tensor, condition: Tensor) -> Tensor:
        h = modulate(self.norm(h), *self.modulation(condition).chunk(2, dim=-1))
        if not self.shape.cls:
            return F.pad(self.patch_out(h), (0, 0, 1, 0)).float()
        return torch.cat([self.cls_out(h[:, :1]), self.patch_out(h[:, 1:])], dim=1).float()

    def forward(self, z: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Noisy features z, (B, 1+N, C), at times t with labels y, to an estimate of the clean ones."""
        h, condition = self.embed(z, t, y)
        for output in self.layers(h, condition, y):
            h = output
        return self.head(h, condition)

    def compile_blocks(self) -> None:
        """The blocks share one compiled graph for each input shape, so this is quick even for XL."""
        for block in self.blocks:
            block.compile(dynamic=False)
