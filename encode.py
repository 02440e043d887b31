"""Images through frozen DINOv2, once, into the feature cache that train.py reads (Section 3).

python encode.py --images photos --out cache
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

import decoders
import download
import released
import runtime
from data import Cache, CacheWriter
from images import Images, spread
from runtime import RANK, WORLD, progress, reading, require, require_at_least

ENCODERS = {  # a timm ViT, and the size of its download
    "dinov2-s": ("vit_small_patch14_reg4_dinov2.lvd142m", "88 MB"),
    "dinov2-b": ("vit_base_patch14_reg4_dinov2.lvd142m", "346 MB"),
}


@dataclass
class Config:
    images: Path
    """A folder with one subfolder for each class, a flat folder, or an .npz."""
    out: Path = Path("cache")
    size: int = 256
    """Side of the pictures, a multiple of 16."""
    encoder: str = "dinov2-s"
    """dinov2-s or dinov2-b."""
    flip: bool = True
    """Also encode each mirrored image, which doubles the cache."""
    batch: int = 32
    weights: Path | None = None
    """The encoder's model.safetensors, instead of a download."""
    decoder: Path | None = None
    """A decoder for the reconstruction sheet, instead of the released one."""


def require_size(size: int) -> None:
    require(size > 0 and size % decoders.PATCH == 0, f"--size must be a positive multiple of 16, not {size}")


def pretrained(name: str, size: str, weights: Path | None, **options: Any) -> Any:
    """A frozen timm model without its classifier."""
    weights = weights or download.from_hub(f"timm/{name}", "model.safetensors", size)
    with reading(weights, f"the weights of {name}"):
        model = timm.create_model(name, True, pretrained_cfg_overlay={"file": weights}, num_classes=0, **options)
    return model.eval().requires_grad_(False)


def normalize(image: Tensor) -> Tensor:
    """Pictures in [0, 1], (B, 3, size, size), to the scale that DINOv2 was trained on."""
    mean, std = image.new_tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
    return (image - mean) / std


class Encoder(nn.Module):
    def __init__(self, name: str, size: int, weights: Path | None = None) -> None:
        super().__init__()
        require(name in ENCODERS, f"unknown encoder '{name}'. Choose from {', '.join(ENCODERS)}")
        require_size(size)
        self.side = size // decoders.PATCH * 14  # one of DINOv2's 14-pixel patches for each token
        self.vit = pretrained(*ENCODERS[name], weights, img_size=self.side)
        self.vit.norm = nn.LayerNorm(self.vit.embed_dim, eps=1e-6, elementwise_affine=False)  # as RAE does

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, size, size, 3) uint8 to raw features, (B, 1+N, C). The registers are dropped."""
        image = pixels.to(self.vit.pos_embed.device).permute(0, 3, 1, 2) / 255
        image = F.interpolate(image, self.side, mode="bicubic")  # no antialiasing and no clamp, as released
        tokens = self.vit.forward_features(normalize(image))
        return torch.cat([tokens[:, :1], tokens[:, self.vit.num_prefix_tokens :]], dim=1)


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "batch")
    device, images = runtime.setup(), Images(config.images)
    encoder = Encoder(config.encoder, config.size, config.weights).to(device)
    if config.decoder:
        released.read_decoder(config.decoder, config.encoder, config.size)  # complain now, not in an hour
    shape = [1 + config.flip, 1 + (config.size // decoders.PATCH) ** 2, encoder.vit.embed_dim]
    plan = {"encoder": config.encoder, "size": config.size, "flip": config.flip, "shape": shape}
    plan |= {"source": config.images.resolve(), "fingerprint": images.fingerprint()}
    writer = CacheWriter(config.out, plan, len(images))
    writer.require_space()
    readable = any(images.read([index], config.size)[0] for index in range(len(images)))
    require(readable, f"none of the {len(images)} image(s) in {config.images} can be read")
    runtime.barrier()  # every process has seen the same work to do
    if RANK == 0:
        writer.begin()
    runtime.barrier()

    def encoded(shard: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for indices, pixels in images.batches(writer.shards[shard], config.size, config.batch):
            # Mirror the image, not the features: DINOv2 knows left from right.
            views = [pixels, pixels.flip(2)] if config.flip else [pixels]
            yield pixels, torch.from_numpy(images.labels[indices]), torch.stack([encoder(v) for v in views], dim=1)
            bar.update(len(indices))

    mine = writer.todo[RANK::WORLD]
    with progress("encode", sum(len(writer.shards[shard]) for shard in mine)) as bar:
        for shard in mine:
            images.skipped = []
            writer.write(shard, encoded(shard), images.skipped)
    runtime.barrier()
    if RANK > 0:
        return {}
    writer.finish(images.classes)

    cache, sheet, fitted = Cache(config.out), None, config.out / decoders.FILE
    path = config.decoder or (fitted if fitted.exists() else None)
    if decoder := released.find_decoder(path, config.encoder, config.size, "reconstruction sheet yet"):
        rows, pixels = cache.find(images.read(spread(len(images), 8), config.size)[1])
        if len(rows):
            sheet = config.out / "reconstructions.png"
            decoder.to(device).save_reconstructions(sheet, cache.read(rows), pixels)
    return {"images": len(cache), "classes": cache.info["classes"], "skipped": cache.info["skipped"], "sheet": sheet}


if __name__ == "__main__":
    runtime.run(main, Config)
