"""Images through a frozen encoder, once, into the feature cache that training reads (Section 3).

python encode.py --images photos --out cache
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support import cli, decoders, devices, pretrained
from support.batches import spread
from support.cache import Cache
from support.cache_writer import CacheWriter
from support.decoders import PATCH
from support.devices import RANK, WORLD, barrier, on_first
from support.errors import require, require_at_least
from support.files import exclusive
from support.images import Images
from support.pixels import RAW, SRGB

ENCODERS = {  # any plain timm ViT with a class token
    "dinov2-s": "vit_small_patch14_reg4_dinov2.lvd142m",
    "dinov2-b": "vit_base_patch14_reg4_dinov2.lvd142m",
}


@dataclass
class Config:
    images: Path
    """A folder, an .npz, parquet or WebDataset shards, or hf:NAME. docs/your-data.md has the layouts."""
    out: Path = Path("cache")
    size: int = 256
    """Side of the pictures, a multiple of 16."""
    encoder: str = "dinov2-s"
    """dinov2-s or dinov2-b."""
    flip: bool = True
    """Also encode each mirrored image, which doubles the cache."""
    raw_pixels: bool = False
    """Ignore rotation, colour profiles and transparency, as the official loader does."""
    batch: int = 32
    weights: Path | None = None
    """The encoder's model.safetensors, instead of a download."""
    decoder: Path | None = None
    """A decoder for the reconstruction sheet, instead of the released one."""


def require_size(size: int) -> None:
    require(size > 0 and size % PATCH == 0, f"--size must be a positive multiple of {PATCH}, not {size}")


class Encoder(nn.Module):
    def __init__(self, name: str, size: int, weights: Path | None = None) -> None:
        super().__init__()
        require(name in ENCODERS, f"unknown encoder '{name}'. Choose from {', '.join(ENCODERS)}")
        require_size(size)
        outline = pretrained.outline(ENCODERS[name])
        has_cls = getattr(outline, "cls_token", None) is not None
        require(has_cls, f"{ENCODERS[name]} has no class token, which RiT needs as [CLS]")
        require(pretrained.has_plain_patches(outline), f"{ENCODERS[name]} is not a plain ViT")
        # One of the encoder's patches for each token: DINOv2 has 14 pixels, so it sees 256 as 224.
        self.side = size // PATCH * outline.patch_embed.patch_size[0]
        self.vit = pretrained.frozen(ENCODERS[name], weights, img_size=self.side)
        self.vit.norm = nn.LayerNorm(self.vit.embed_dim, eps=1e-6, elementwise_affine=False)  # as RAE does
        self.name = name + (pretrained.unless_published(self.vit) if weights else "")  # as files record it

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, size, size, 3) uint8 to raw features, (B, 1+N, C). The registers are dropped."""
        image = pixels.to(self.vit.cls_token.device).permute(0, 3, 1, 2) / 255
        image = F.interpolate(image, self.side, mode="bicubic")  # no antialiasing and no clamp, as released
        tokens = self.vit.forward_features(pretrained.normalize(image, self.vit))
        return torch.cat([tokens[:, :1], tokens[:, self.vit.num_prefix_tokens :]], dim=1)


def draw_reconstructions(
    cache: Cache, images: Images, asked: Path | None, device: torch.device
) -> Path | None:
    """What a decoder keeps of a few images. No sample will be better."""
    sheet = cache.folder / "reconstructions.png"
    if sheet.exists() and not asked:
        return sheet
    path = asked or decoders.first_in(cache.folder)
    decoder = decoders.read_optional(path, cache.encoder, cache.size, "reconstruction sheet yet")
    if decoder is None:
        return None
    _, pixels = images.read(spread(len(images), 8), cache.size)
    rows, pixels = cache.find(pixels)
    if len(rows) == 0:
        return None
    decoder.to(device).save_reconstructions(sheet, cache.read(rows), pixels)
    return sheet


@exclusive("out")
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "batch")
    device = devices.setup()
    images = Images(config.images, RAW if config.raw_pixels else SRGB)
    images.announce()
    encoder = Encoder(config.encoder, config.size, config.weights).to(device)
    if config.decoder:
        decoders.read(config.decoder, encoder.name, config.size)  # complain now, not in an hour
    plan = {
        "encoder": encoder.name,
        "size": config.size,
        "flip": config.flip,
        "shape": [1 + config.flip, 1 + (config.size // PATCH) ** 2, encoder.vit.embed_dim],  # views, 1+N, C
        "source": images.address,
        "pixels": images.pixels,
        "fingerprint": on_first(images.fingerprint),
    }
    writer = CacheWriter(config.out, plan, len(images))
    writer.recognize(images)
    writer.retry(images)
    writer.require_space()
    readable = any(images.read([index], config.size)[0] for index in range(len(images)))
    require(readable, f"none of the {len(images)} image(s) in {config.images} can be read")
    writer.begin()

    def encoded(shard: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for indices, pixels in images.batches(writer.shards[shard], config.size, config.batch):
            # Mirror the image, not the features: the encoder knows left from right.
            views = [pixels, pixels.flip(2)] if config.flip else [pixels]
            features = torch.stack([encoder(view) for view in views], dim=1)
            yield pixels, torch.from_numpy(images.labels[indices]), features
            bar.update(len(indices))

    mine = writer.todo[RANK::WORLD]
    with cli.progress("encode", sum(len(writer.shards[shard]) for shard in mine)) as bar:
        for shard in mine:
            skipped = (images.name(index) for index in writer.shards[shard] if index in images.skipped)
            writer.write(shard, encoded(shard), skipped)  # which also sums each element and its square
    barrier()
    on_first(lambda: writer.accept_losses(images))
    if RANK > 0:
        return {}
    writer.finish(images.classes)  # the sums become the statistics of `flow.Stats`
    cache = Cache(config.out)
    return {
        "images": len(cache),
        "classes": cache.info["classes"],
        "skipped": cache.info["skipped"],
        "sheet": draw_reconstructions(cache, images, config.decoder, device),
    }


if __name__ == "__main__":
    cli.run(main, Config)
