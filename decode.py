"""Fit a small decoder, from a cache's features back to pixels. The same command resumes.

python decode.py --cache cache --steps 2000
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fid
import runtime
from critic import Critic
from data import Cache
from decoders import FILE, PATCH, ConvDecoder, ConvShape
from images import Images, spread
from optimizer import Optimizer, lr_factor
from runtime import progress, read_tensors, require, require_at_least, write_tensors

FEATURE_NOISE = 0.8  # generated features are imperfect, so the fit sees up to this many deviations of noise
WINDOW = 6  # tokens each way. Larger pictures are painted and judged one random window at a time
DEEP_FROM = 0.35  # until this share of the fit, the critic runs only its first blocks, at half the cost
ADVERSARIAL_WEIGHT = 0.2  # at the end; it grows from 0
LONG_FIT = 2500  # steps. A shorter fit weighs the pixels more, or it would have textures before it has shapes
POOL_BYTES = 2**27  # of pixels in memory at once
SAVE_EVERY, WARMUP = 200, 20
JUDGE = "resnet18.a1_in1k"  # no loss uses it


@dataclass
class Config:
    cache: Path = Path("cache")
    """The decoder is written into this cache, and train.py copies it into the run."""
    images: Path | None = None
    """The cache's images, if they have moved since encoding."""
    steps: int = 2000
    batch: int = 8
    width: int = 256
    """A multiple of 32."""
    depth: int = 2
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""
    overwrite: bool = False
    """Replace the decoder that the cache already has, or an unfinished fit with other settings. One with
    the same settings resumes."""


class Pairs:
    """Features with their pixels. A large folder is dealt into lots, and one lot is in memory at a time."""

    def __init__(self, cache: Cache, images: Images, batch: int) -> None:
        self.cache, self.images, self.batch = cache, images, batch
        capacity = max(POOL_BYTES // (3 * cache.size**2), 4)
        self.lots = math.ceil(len(images) / capacity)
        self.steps_a_lot = math.ceil(len(images) / self.lots / batch)  # one pass
        self.load(0)
        held_out = spread(len(self.rows), min(len(self.rows) // 20 + 1, 256))
        self.held_rows = self.rows[held_out]
        self.held_pixels = self.pixels[held_out]

    def load(self, lot: int) -> None:
        self.lot = lot
        _, pixels = self.images.read(range(lot, len(self.images), self.lots), self.cache.size)
        self.rows, self.pixels = self.cache.find(pixels)
        found = len(self.rows)
        require(found >= 2, f"a fit needs at least 2 of the cache's images, and found {found} in {self.images.path}")

    def draw(self, step: int) -> tuple[Tensor, Tensor]:
        """Raw features, and targets in [0, 1], (B, 3, size, size)."""
        lot = step // self.steps_a_lot % self.lots
        if lot != self.lot:
            self.load(lot)
        rng = np.random.default_rng(step)
        chosen = rng.choice(np.flatnonzero(~np.isin(self.rows, self.held_rows)), self.batch)
        mirrored = bool(rng.integers(self.cache.views))
        target = self.pixels[chosen].permute(0, 3, 1, 2) / 255
        return self.cache.read(self.rows[chosen], mirrored).float(), target.flip(3) if mirrored else target


class Fit:
    def __init__(self, cache: Cache, width: int, depth: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.decoder = ConvDecoder(ConvShape(cache.channels, cache.size // PATCH, width, depth))
        self.decoder.mean, self.decoder.var = cache.stats.mean, cache.stats.var
        self.decoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.window = min(self.decoder.shape.grid, WINDOW)
        self.critic = Critic(self.window * PATCH).to(device)
        self.nets = nn.ModuleDict({"decoder": self.decoder, "heads": self.critic.heads})
        # Muon takes the matrices and kernels, but for the thin ones that read noise or write colours.
        matrices = [p for p in self.decoder.parameters() if p.ndim > 1 and min(p.shape[:2]) > 12]
        self.optimizers = {
            "decoder": Optimizer(self.decoder, 2e-3, matrices, muon_lr=0.01),
            "heads": Optimizer(self.critic.heads, 2e-3, betas=(0.0, 0.99)),
        }

    def update(self, features: Tensor, target: Tensor, step: int, steps: int, bf16: bool) -> Tensor:
        """One step of the decoder and one of the critic's heads. Returns the decoder's loss."""
        torch.manual_seed(step)  # so a resumed fit draws what an unbroken one would
        features, target = features.to(self.device), target.to(self.device)
        level = FEATURE_NOISE * torch.rand(len(features), 1, 1, device=self.device)
        features = features + level * self.decoder.var.sqrt() * torch.randn_like(features)
        top, left = torch.randint(self.decoder.shape.grid - self.window + 1, (2,)).tolist()
        side = self.window * PATCH
        target = target.narrow(2, top * PATCH, side).narrow(3, left * PATCH, side)
        # On so few tokens, a CPU's fused attention has a very slow backward pass in bfloat16.
        with runtime.autocast(self.device, bf16), sdpa_kernel(SDPBackend.MATH):
            layout = self.decoder.train().layout(features)
            image = self.decoder.paint(layout.narrow(2, top, self.window).narrow(3, left, self.window))
            perceptual, adversarial, hinge = self.critic(image, target, deep=step >= DEEP_FROM * steps)
        pixel = max(LONG_FIT / steps, 1) * F.l1_loss(image, target)
        loss = pixel + perceptual + ADVERSARIAL_WEIGHT * step / steps * adversarial
        loss.backward(inputs=list(self.decoder.parameters()))
        hinge.backward()
        with runtime.autocast(self.device, bf16):
            self.optimizers["decoder"].update(lr_factor(step, steps, WARMUP, decay=True))
            self.optimizers["heads"].update(1)
        return loss.detach()

    def save(self, path: Path, record: dict[str, Any]) -> None:
        tensors = self.nets.state_dict(prefix="nets.")
        for name, optimizer in self.optimizers.items():
            tensors |= {f"{name}.{key}": value for key, value in optimizer.tensors().items()}
        write_tensors(path, tensors, record)

    def restore(self, path: Path) -> None:
        with runtime.reading(path, "an unfinished fit"):
            self.nets.load_state_dict(read_tensors(path, "nets.")[0])
            for name, optimizer in self.optimizers.items():
                optimizer.restore(read_tensors(path, f"{name}.")[0])


def scores(decoder: ConvDecoder, features: Tensor, pixels: Tensor, judge: fid.Extractor) -> dict[str, float]:
    """PSNR favours blur. The cosine distance between the judge's features of a pair does not."""
    errors, distances = [], []
    for part, real in zip(features.split(16), pixels.split(16), strict=True):
        decoded = decoder.pixels(part)
        errors.append(((decoded.float() - real) / 255).square().mean(dim=(1, 2, 3)))
        distances.append(1 - F.cosine_similarity(judge(decoded)["pool"], judge(real)["pool"]))
    psnr = -10 * torch.cat(errors).mean().clamp_min(1e-10).log10()
    return {"psnr": psnr.item(), "feature_distance": torch.cat(distances).mean().item()}


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps", "batch", "width", "depth")
    require(config.width % 32 == 0, f"--width must be a multiple of 32, not {config.width}")
    require(runtime.WORLD == 1, "decode.py runs in one process: start it without torchrun")
    cache = Cache(config.cache)
    path = config.cache / FILE
    require(config.overwrite or not path.exists(), f"{path} exists. Pass --overwrite to fit a new one in its place")
    source = config.images or Path(cache.info["source"])
    require(source.exists(), f"{source} does not exist. Say where the cache's images are with --images")
    state = config.cache / "fit" / "state.safetensors"
    settings = f"--steps {config.steps} --batch {config.batch} --width {config.width} --depth {config.depth}"
    saved: Any = read_tensors(state, "none")[1] if state.exists() else {"settings": settings, "step": 0}
    start = saved["step"] if saved["settings"] == settings else 0
    advice = f"there is an unfinished fit with {saved['settings']}. Match that, or delete {state}"
    require(config.overwrite or saved["settings"] == settings, advice)

    device = runtime.setup()
    pairs = Pairs(cache, Images(source), config.batch)
    judge = fid.extractor(JUDGE, cache.size, None, device)  # a failed download should not wait for the end
    fit = Fit(cache, config.width, config.depth, device)
    if start:
        fit.restore(state)
    else:
        for stale in state.parent.glob("[0-9]" * 7 + ".png"):
            stale.unlink()
    shown = spread(len(pairs.held_rows), 10)
    examples = cache.read(pairs.held_rows[shown]), pairs.held_pixels[shown]
    with progress("fit decoder", config.steps, start) as bar:
        for step in range(start, config.steps):
            loss = fit.update(*pairs.draw(step), step, config.steps, config.bf16)
            bar.update()
            done = step + 1
            if done % SAVE_EVERY == 0 or done == config.steps:
                require(loss.isfinite(), f"the decoder's loss became non-finite by step {done}")
                fit.save(state, {"settings": settings, "step": done})
                fit.decoder.eval().save_reconstructions(state.with_name(f"{done:07}.png"), *examples)

    decoder = fit.decoder.eval()
    result = scores(decoder, cache.read(pairs.held_rows), pairs.held_pixels, judge)
    sheet = config.cache / "reconstructions.png"
    decoder.save_reconstructions(sheet, *examples)
    decoder.save(path, cache.encoder)
    state.unlink()
    return result | {"held_out": len(pairs.held_rows), "decoder": path, "sheet": sheet}


if __name__ == "__main__":
    runtime.run(main, Config)
