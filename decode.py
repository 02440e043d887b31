"""Features back to pixels: RAE's ViT decoder, and a quick fit of a small one where no released one applies.

python decode.py --cache cache --steps 2000
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.vision_transformer import Block
from torch import Tensor, nn

import runtime
from data import Cache, pixel_hashes
from figures import save_sheet
from images import Images, spread
from model import position_table
from runtime import progress, read_tensors, reading, require, require_at_least, write_tensors

PATCH = 16  # pixels a token, each way
FILE = "decoder.safetensors"
FIT_BYTES = 2**31  # the fit holds at most this many bytes of pixels
FEATURE_NOISE = 0.3  # generated features are imperfect, so the fit sees up to this many deviations of noise


@dataclass
class Config:
    cache: Path = Path("cache")
    """The decoder is written into this cache, and train.py copies it into the run."""
    images: Path | None = None
    """The cache's images, if they have moved since encoding."""
    steps: int = 2000
    batch: int = 32
    width: int = 160
    """A multiple of 32."""
    depth: int = 2
    overwrite: bool = False
    """Replace the decoder that the cache already has."""


@dataclass(frozen=True)
class DecoderShape:
    channels: int
    grid: int
    width: int
    depth: int
    heads: int
    inner: int
    overlap: bool = False  # ours; the released decoder is large enough to hide its seams by itself


class Decoder(nn.Module):
    positions: Tensor

    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.shape = shape
        norm: Any = partial(nn.LayerNorm, eps=1e-12)
        ratio = (shape.inner + 0.5) / shape.width  # timm rounds down
        self.embed = nn.Linear(shape.channels, shape.width)
        self.cls = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.register_buffer("positions", position_table(shape.grid, shape.width))
        blocks = [Block(shape.width, shape.heads, ratio, qkv_bias=True, norm_layer=norm) for _ in range(shape.depth)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm(shape.width)
        self.head = nn.Linear(shape.width, PATCH * PATCH * 3)

    @staticmethod
    def from_weights(shape: DecoderShape, weights: dict[str, Tensor]) -> "Decoder":
        with torch.device("meta"):
            decoder = Decoder(shape)
        decoder.load_state_dict(weights, assign=True)
        return decoder

    def forward(self, features: Tensor) -> Tensor:
        """Raw features, (B, 1+N, C), to pictures in about [0, 1], (B, 3, size, size). Their [CLS] is unused."""
        B, G = len(features), self.shape.grid
        h = torch.cat([self.cls.expand(B, -1, -1), self.embed(features[:, 1:])], dim=1) + self.positions
        tiles = self.head(self.norm(self.blocks(h))[:, 1:]).float()
        tiles = tiles.view(B, G, G, PATCH, PATCH, 3).permute(0, 5, 1, 3, 2, 4)  # (B, 3, G, PATCH, G, PATCH)
        image = tiles.reshape(B, 3, G * PATCH, G * PATCH)
        if self.shape.overlap:
            blend = blend_matrix(G).to(image.device)
            image = (blend @ image @ blend.T).float()
        mean, std = image.new_tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
        return image * std + mean

    @torch.no_grad()
    def pixels(self, features: Tensor) -> Tensor:
        """As 8-bit images on the CPU, (B, size, size, 3)."""
        image = self(features.to(self.cls.device).float())
        return (image * 255).clamp(0, 255).round().byte().permute(0, 2, 3, 1).cpu()

    def save(self, path: Path, encoder: str) -> None:
        write_tensors(path, self.state_dict(), {"encoder": encoder, "shape": asdict(self.shape)})


def blend_matrix(grid: int) -> Tensor:
    """Along one axis: stretch each tile to twice its size, and cross-fade it with its neighbours.

    No pixel then lies on a border between two tokens, so there are no seams, at the price of the finest detail.
    """
    fade = torch.sin(torch.pi * (torch.arange(PATCH) + 0.5) / PATCH) ** 2
    index = torch.arange(grid * PATCH)
    place = index // PATCH * (PATCH // 2) + index % PATCH - PATCH // 4  # in a picture of half the size
    weights = (torch.arange(grid * PATCH // 2)[:, None] == place) * fade.repeat(grid)
    weights = weights / weights.sum(dim=1, keepdim=True)
    return F.interpolate(weights[None, None], scale_factor=(2, 1), mode="bicubic")[0, 0]


def load(path: Path) -> tuple[Decoder, str]:
    """A fitted decoder, and the name of the encoder whose features it reads."""
    weights, info = read_tensors(path)
    with reading(path, "a decoder from decode.py"):
        return Decoder.from_weights(DecoderShape(**info["shape"]), weights), info["encoder"]


def cached_pixels(cache: Cache, images: Images, indices: Iterable[int]) -> tuple[np.ndarray, Tensor]:
    """The cache's row and the crop of each of these images that it holds. Identical images count once."""
    row_of = {value: row for row, value in enumerate(cache.hashes.tolist())}
    _, pixels = images.read(indices, cache.size)
    found = {row_of[value]: i for i, value in enumerate(pixel_hashes(pixels)) if value in row_of}
    return np.array(list(found)), pixels[list(found.values())]


def save_reconstructions(decoder: Decoder, cache: Cache, rows: np.ndarray, pixels: Tensor) -> Path:
    path = cache.folder / "reconstructions.png"
    save_sheet(path, [("image", pixels), ("decoded", decoder.pixels(cache.read(rows)))])
    return path


def pixel_loss(image: Tensor, target: Tensor) -> Tensor:
    """L1 on the pixels and on their differences, which keeps edges."""
    error = image - target
    return error.abs().mean() + error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


def orthogonalize(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz step, in float32: torch.optim.Muon uses bfloat16, which most CPUs emulate slowly."""
    if len(update) > update.shape[1]:
        return orthogonalize(update.T).T
    update = update / (update.norm() + 1e-7)
    for _ in range(4):
        gram = update @ update.T
        update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
    return update


def fit(decoder: Decoder, cache: Cache, rows: np.ndarray, pixels: Tensor, config: Config) -> None:
    """Muon for the inner matrices, which is worth about 1 dB in a short fit, and AdamW for the rest."""
    device, rng = decoder.cls.device, np.random.default_rng(0)
    momenta = {p: torch.zeros_like(p) for p in decoder.parameters() if p.ndim == 2 and p is not decoder.head.weight}
    adam = torch.optim.AdamW([p for p in decoder.parameters() if p not in momenta], betas=(0.9, 0.95), fused=True)
    nn.init.zeros_(decoder.head.weight)
    decoder.positions *= 3  # or the features drown them
    deviation = cache.stats.var.sqrt().to(device)
    with progress("fit decoder", config.steps) as bar:
        for step in range(config.steps):
            chosen, mirrored = rng.integers(len(rows), size=config.batch), bool(rng.integers(cache.views))
            features = cache.read(rows[chosen], mirrored).to(device).float()
            level = FEATURE_NOISE * torch.rand(config.batch, 1, 1, device=device)
            target = pixels[torch.from_numpy(chosen)].to(device).permute(0, 3, 1, 2).contiguous() / 255
            with runtime.autocast(device):
                image = decoder(features + level * deviation * torch.randn_like(features))
            pixel_loss(image, target.flip(3) if mirrored else target).backward()
            pace = min((step + 1) / 50, 2 * (1 - step / config.steps), 1)
            adam.param_groups[0]["lr"] = pace * 0.5 / config.width
            adam.step()
            for p, momentum in momenta.items():
                assert p.grad is not None
                p.data -= pace * 0.02 * orthogonalize(p.grad.lerp(momentum.lerp_(p.grad, 0.1), 0.9))
            decoder.zero_grad()
            bar.update()


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps", "batch", "width", "depth")
    require(config.width % 32 == 0, f"--width must be a multiple of 32, not {config.width}")
    require(runtime.WORLD == 1, "decode.py runs in one process: start it without torchrun")
    cache, path = Cache(config.cache), config.cache / FILE
    require(config.overwrite or not path.exists(), f"{path} exists. Pass --overwrite to fit a new one in its place")
    source = config.images or Path(cache.info["source"])
    require(source.exists(), f"{source} does not exist. Say where the cache's images are with --images")
    images = Images(source)
    rows, pixels = cached_pixels(cache, images, spread(len(images), FIT_BYTES // (3 * cache.size**2)))
    require(len(rows) >= 2, f"a fit needs at least 2 of the cache's images, and {source} has {len(rows)}")
    held_out = torch.zeros(len(rows), dtype=torch.bool)
    held_out[torch.from_numpy(spread(len(rows), min(len(rows) // 20 + 1, 256)))] = True

    torch.manual_seed(0)
    D = config.width
    shape = DecoderShape(cache.channels, cache.size // PATCH, D, config.depth, D // 32, 2 * D, overlap=True)
    decoder = Decoder(shape).to(runtime.setup())
    fit(decoder, cache, rows[~held_out.numpy()], pixels[~held_out], config)
    decoder.save(path, cache.encoder)

    rows, pixels = rows[held_out.numpy()], pixels[held_out]
    decoded = torch.cat([decoder.pixels(features) for features in cache.read(rows).split(config.batch)])
    error = ((decoded.float() - pixels) / 255).square().mean().clamp_min(1e-10)
    shown = spread(len(rows), 10)
    sheet = save_reconstructions(decoder, cache, rows[shown], pixels[torch.from_numpy(shown)])
    return {"psnr": -10 * error.log10().item(), "held_out": len(rows), "decoder": path, "sheet": sheet}


if __name__ == "__main__":
    runtime.run(main, Config)
