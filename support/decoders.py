"""The networks from features back to pixels: a small convolutional one, and RAE's ViT.

Each takes raw features, (B, 1+N, C), to pictures in about [0, 1], (B, 3, size, size).

One rule chooses a run's decoder: --decoder, else its own, else its cache's, else the released one.
"""

import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flow import Stats
from model import position_table
from support import official, pth
from support.cli import say
from support.devices import uninitialised
from support.errors import UserError, reading, require
from support.figures import save_sheet
from support.files import read_tensors, write_tensors

PATCH = 16  # pixels a token, each way
FILE = "decoder.safetensors"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DecoderShape:
    channels: int
    grid: int
    width: int
    depth: int


@dataclass(frozen=True)
class ViTShape(DecoderShape):
    heads: int
    inner: int
    overlap: bool = False  # small ViTs stored in caches and runs have it; RAE's hides its seams by itself


class Decoder(nn.Module):
    shape: DecoderShape
    steps: int | None = None  # of its fit, if that is known

    @torch.no_grad()
    def pixels(self, features: Tensor) -> Tensor:
        """As 8-bit images on the CPU, (B, size, size, 3). In float32, as the official code decodes."""
        image = self(features.to(next(self.parameters()).device).float())
        return (image * 255).clamp(0, 255).round().byte().permute(0, 2, 3, 1).cpu()

    def save(self, path: Path, encoder: str) -> None:
        """In half precision where that loses nothing."""
        weights = self.state_dict()
        weights |= {key: value.half() for key, value in weights.items() if value.half().float().equal(value)}
        write_tensors(path, weights, {"encoder": encoder, "shape": asdict(self.shape), "steps": self.steps})

    def save_reconstructions(self, path: Path, features: Tensor, pixels: Tensor) -> None:
        save_sheet(path, [("image", pixels), ("decoded", self.pixels(features))])


def to_unit_range(image: Tensor) -> Tensor:
    mean, std = image.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return image * std + mean


class Block(nn.Module):
    """A plain ViT block. timm has one, but importing timm takes longer than drawing the demo's pictures."""

    def __init__(self, width: int, heads: int, inner: int, qkv_bias: bool = False, eps: float = 1e-6) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width, qkv_bias), "proj": nn.Linear(width, width)}
        )
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(h)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = h + self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return h + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(h))))


class Unfold(nn.Module):
    """Twice the resolution: a smooth enlargement, plus detail from how a cell differs from its neighbours.

    A plain pixel shuffle would stamp one pattern on every cell of a flat area, and so draw a grid.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.smooth = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
        self.detail = nn.Conv2d(inputs, 4 * outputs, kernel, padding=kernel // 2, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        contrast = h - F.avg_pool2d(F.pad(h, (1, 1, 1, 1), "replicate"), 3, stride=1)
        smooth = F.interpolate(self.smooth(h), scale_factor=2, mode="bilinear")
        return smooth + F.pixel_shuffle(self.detail(contrast), 2)


class Grain(nn.Module):
    """Noise to make texture from. It is fixed after the fit, so the same features give the same picture."""

    noise: Tensor

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(channels, 4))
        self.register_buffer("noise", torch.randn(side, side, 4))

    def forward(self, h: Tensor) -> Tensor:
        noise = torch.randn(len(h), *h.shape[2:], 4, device=h.device) if self.training else self.noise[None]
        return h + F.linear(noise, self.weight).permute(0, 3, 1, 2)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.second.weight.data *= 0.1

    def forward(self, h: Tensor) -> Tensor:
        return h + self.second(F.silu(self.first(F.silu(h))))


class ConvDecoder(Decoder):
    """A few ViT blocks lay the picture out, and convolutions paint it."""

    mean: Tensor
    var: Tensor

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.shape = shape
        C, G, D = shape.channels, shape.grid, shape.width
        self.register_buffer("mean", torch.zeros(1 + G * G, C))  # the fit puts the cache's statistics here
        self.register_buffer("var", torch.ones(1 + G * G, C))
        self.embed = nn.Linear(C, D)
        self.embed_cls = nn.Linear(C, D)
        self.positions = nn.Parameter(0.1 * torch.randn(1, 1 + G * G, D))
        self.blocks = nn.Sequential(*(Block(D, D // 32, 2 * D) for _ in range(shape.depth)), nn.LayerNorm(D))
        self.convolutions = nn.Sequential(
            Unfold(D, D // 2, kernel=1),
            Grain(D // 2, 2 * G),
            Residual(D // 2),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(D // 2, D // 4, 3, padding=1),
            Grain(D // 4, 4 * G),
            Residual(D // 4),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(D // 4, D // 8, 3, padding=1),
            Grain(D // 8, 8 * G),
            nn.SiLU(),
            Unfold(D // 8, 3, kernel=3),
        )

    def layout(self, features: Tensor) -> Tensor:
        """One vector for each patch, (B, D, G, G)."""
        x = Stats(self.mean, self.var).standardize(features)
        h = self.blocks(self.embed(x) + self.embed_cls(x[:, :1]) / 2 + self.positions)
        return h[:, 1:].unflatten(1, (self.shape.grid, -1)).permute(0, 3, 1, 2)

    def paint(self, layout: Tensor) -> Tensor:
        """The pixels of a layout or, during the fit, of any window of it."""
        return to_unit_range(self.convolutions(layout.contiguous(memory_format=torch.channels_last)).float())

    def forward(self, features: Tensor) -> Tensor:
        return self.paint(self.layout(features))


class ViTDecoder(Decoder):
    shape: ViTShape
    positions: Tensor

    def __init__(self, shape: ViTShape) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Linear(shape.channels, shape.width)
        self.cls = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.register_buffer("positions", position_table(shape.grid, shape.width))
        block = partial(Block, shape.width, shape.heads, shape.inner, qkv_bias=True, eps=1e-12)
        self.blocks = nn.Sequential(*(block() for _ in range(shape.depth)))
        self.norm = nn.LayerNorm(shape.width, eps=1e-12)
        self.head = nn.Linear(shape.width, PATCH * PATCH * 3)

    def forward(self, features: Tensor) -> Tensor:
        """The features' [CLS] is unused."""
        B, G = len(features), self.shape.grid
        h = torch.cat([self.cls.expand(B, -1, -1), self.embed(features[:, 1:])], dim=1) + self.positions
        tiles = self.head(self.norm(self.blocks(h))[:, 1:]).float()
        tiles = tiles.view(B, G, G, PATCH, PATCH, 3).permute(0, 5, 1, 3, 2, 4)  # (B, 3, G, PATCH, G, PATCH)
        image = tiles.reshape(B, 3, G * PATCH, G * PATCH)
        if self.shape.overlap:
            blend = blend_matrix(G).to(image.device)
            image = (blend @ image @ blend.T).float()
        return to_unit_range(image)


def blend_matrix(grid: int) -> Tensor:
    """Along one axis: stretch each tile to twice its size, and cross-fade it with its neighbours.

    No pixel then lies on a border between two tokens. That costs the finest detail, and leaves no seams.
    """
    fade = torch.sin(torch.pi * (torch.arange(PATCH) + 0.5) / PATCH) ** 2
    index = torch.arange(grid * PATCH)
    place = index // PATCH * (PATCH // 2) + index % PATCH - PATCH // 4  # in a picture of half the size
    weights = (torch.arange(grid * PATCH // 2)[:, None] == place) * fade.repeat(grid)
    weights = weights / weights.sum(dim=1, keepdim=True)
    return F.interpolate(weights[None, None], scale_factor=(2, 1), mode="bicubic")[0, 0]


def from_weights(shape: dict[str, Any], weights: dict[str, Tensor]) -> Decoder:
    with uninitialised():
        decoder = ViTDecoder(ViTShape(**shape)) if "heads" in shape else ConvDecoder(DecoderShape(**shape))
    decoder.load_state_dict({key: value.float() for key, value in weights.items()}, assign=True)
    return decoder.eval()


def first_in(*folders: Path | None) -> Path | None:
    """The decoder of the first of these folders that has one. None stands for the released one."""
    paths = (folder / FILE for folder in folders if folder)
    return next(filter(os.path.exists, paths), None)


def read(path: Path | None, encoder: str, size: int) -> Decoder:
    """The decoder at `path`, ours or RAE's, or else the released one for these features."""
    if path and path.suffix == ".safetensors":
        weights, info = read_tensors(path)
        with reading(path, "a fitted decoder"):
            decoder = from_weights(info["shape"], weights)
            decoder.steps = info.get("steps")
            made_for = info["encoder"]
    else:
        weights = pth.load(path)[0] if path else official.released_decoder(encoder, size)
        with reading(path, "an RAE decoder") if path else nullcontext():
            decoder = from_weights(*official.convert_decoder(weights, size // PATCH))
        made_for = official.encoder_of(decoder.shape.channels)
    side = decoder.shape.grid * PATCH
    mismatch = f"{path or 'the released decoder'} decodes {made_for} at size {side}, not {encoder} at {size}"
    require((made_for, side) == (encoder, size), mismatch)
    return decoder


def read_optional(path: Path | None, encoder: str, size: int, purpose: str) -> Decoder | None:
    """For work that can go on without pictures: the released decoder may be out of reach."""
    try:
        return read(path, encoder, size)
    except UserError as error:
        if path:
            raise
        say(f"no {purpose}: {error}")
        return None
