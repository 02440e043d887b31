"""Fit a small decoder, from a cache's features back to pixels. The same command resumes.

python decode.py --cache cache --steps 2000
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from encode import Encoder
from support import cli, decoders, devices, pretrained
from support.batches import spread
from support.cache import Cache
from support.cli import Stop
from support.decoder_fit import Pairs, Unfinished
from support.decoders import PATCH, ConvDecoder, Decoder, DecoderShape
from support.devices import WORLD
from support.errors import require, require_at_least
from support.files import exclusive
from support.muon import Muon

FEATURE_NOISE = 1.0  # at most, in deviations: see `Fit.roughen`
WINDOW = 6  # tokens each way. Larger pictures are painted and judged one random window at a time
LAYERS = [2, 5, 8, 11]  # the critic's blocks whose outputs are compared
CLS_WEIGHT = 0.25
DEEP_FROM = 0.25  # until this share of the fit, the critic runs only its first blocks, at half the cost
ADVERSARIAL_WEIGHT = 0.2  # at the end; it grows from 0
CRITIC_LIMIT = 100  # times the pixel loss's gradient, which alone holds the colours: DINOv2 hardly sees them
WARMUP = 20
SAVE_EVERY = 200
WATCHED = 32  # held-out images that are scored at each save
CLEARLY_WORSE = 1.25  # times the best error, which is 1 dB
JUDGE = "resnet18.a1_in1k"  # no loss uses it


@dataclass
class Config:
    cache: Path = Path("cache")
    """The decoder is written into this cache, and a new run takes a copy of it."""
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
    """Replace the decoder that the cache already has. Its runs keep their own."""


class Critic(nn.Module):
    """The losses that make a decoder sharp. Both look at a picture through frozen DINOv2-S.

    The perceptual loss asks for the photo's own features. The adversarial one asks for features that small
    heads cannot tell from those of photos, which restores the texture that an average would blur.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder = Encoder("dinov2-s", size)
        C = self.encoder.vit.embed_dim
        heads = [nn.Sequential(nn.Linear(C, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)) for _ in LAYERS]
        self.heads = nn.ModuleList(heads)

    def features(self, image: Tensor, layers: list[int]) -> Tensor:
        """All tokens after each of these blocks, [CLS] first: (layers, B, tokens, C)."""
        outputs = self.encoder.vit.forward_intermediates(
            pretrained.normalize(image, self.encoder.vit),
            layers,
            return_prefix_tokens=True,
            norm=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.stack([torch.cat([prefix, patches], dim=1) for patches, prefix in outputs]).float()

    def realness(self, features: Tensor) -> Tensor:
        """Each layer's head gives every token a score."""
        return torch.stack([head(tokens) for head, tokens in zip(self.heads, features, strict=False)]).float()

    def forward(self, image: Tensor, target: Tensor, deep: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The decoder's perceptual and adversarial losses, and the heads' own. Images: (B, 3, size, size)."""
        # A random crop, not a resize, so the decoder cannot learn to fool one fixed grid of patches.
        # The clamp puts it against an edge more often, or the border would seldom be judged.
        side = self.encoder.side
        slack = image.shape[2] - side
        top, left = torch.randint(-slack // 4, slack + slack // 4 + 1, (2,)).clamp(0, slack).tolist()
        layers = LAYERS if deep else LAYERS[:1]
        fake = self.features(square(image, top, left, side), layers)
        real = self.features(square(target, top, left, side), layers)
        errors = (fake - real).square().mean(dim=3)  # (layers, B, tokens)
        first = errors[0].mean(dim=1) + CLS_WEIGHT * errors[0, :, 0]
        every = errors.mean(dim=(0, 2)) + CLS_WEIGHT * errors[-1, :, 0]
        # The deep blocks and the heads ask for texture. On flat art they would stamp a detail on every token.
        weight = texture(target)
        perceptual = torch.lerp(first, every, weight).mean()
        adversarial = -(weight * self.realness(fake).mean(dim=(0, 2, 3))).mean()
        hinge = F.relu(1 + self.realness(fake.detach())).mean() + F.relu(1 - self.realness(real)).mean()
        return perceptual, adversarial, hinge


def texture(image: Tensor) -> Tensor:
    """Near 1 for a photo and near 0 for flat art, (B,), by the share of pixels that differ from the next."""
    return image.diff(dim=3).any(dim=1).float().mean(dim=(1, 2)) ** 3


def limited(image: Tensor) -> Tensor:
    """The same pictures, but each one's gradient through them is cut down to the critic's limit."""
    pixel_gradient = image[0].numel() ** 0.5 / image.numel()  # the length of a mean absolute error's
    image = image.clone()
    image.register_hook(lambda gradient: gradient.renorm(2, 0, CRITIC_LIMIT * pixel_gradient))
    return image


def square(image: Tensor, top: int, left: int, side: int) -> Tensor:
    return image[..., top : top + side, left : left + side]


def principal_components(cache: Cache) -> tuple[Tensor, Tensor]:
    """Of the standardised tokens: their variances, (C,), and their directions as columns, (C, C)."""
    tokens = cache.stats.standardize(cache.read(spread(len(cache), 256))).flatten(0, 1)
    variances, directions = scipy.linalg.eigh(tokens.double().T.cov().numpy())
    return torch.tensor(variances).float().clamp_min(0), torch.tensor(directions).float()


class Fit:
    def __init__(self, cache: Cache, width: int, depth: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.decoder = ConvDecoder(DecoderShape(cache.channels, cache.size // PATCH, width, depth))
        self.decoder.mean = cache.stats.mean
        self.decoder.var = cache.stats.var
        self.decoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.stats = cache.stats.to(device)
        self.variances, self.directions = (part.to(device) for part in principal_components(cache))
        self.window = min(self.decoder.shape.grid, WINDOW)
        self.critic = Critic(self.window * PATCH).to(device)
        self.nets = nn.ModuleDict({"decoder": self.decoder, "heads": self.critic.heads})
        # Muon takes the matrices and kernels, but for the thin ones that read noise or write colours.
        matrices = [p for p in self.decoder.parameters() if p.ndim > 1 and min(p.shape[:2]) > 12]
        rest = [p for p in self.decoder.parameters() if p not in set(matrices)]
        adam = partial(torch.optim.AdamW, lr=2e-3, weight_decay=0, fused=True)
        self.scheduled = [adam(rest, betas=(0.9, 0.95)), Muon(matrices, lr=0.01)]
        self.optimizers = [*self.scheduled, adam(self.critic.heads.parameters(), betas=(0.0, 0.99))]

    def roughen(self, features: Tensor) -> Tensor:
        """Make real features like generated ones, whose rarer directions are faint and partly wrong.

        A small network's features are its best guess from a noisy state. These are the best linear guess.
        """
        x = self.stats.standardize(features)
        level = FEATURE_NOISE * torch.rand(len(x), 1, 1, device=self.device)
        noisy = x @ self.directions + level * torch.randn_like(x)
        trusted = self.variances / (self.variances + level**2).clamp_min(1e-9)
        return self.stats.restore((trusted * noisy) @ self.directions.T)

    def update(self, features: Tensor, target: Tensor, step: int, steps: int, bf16: bool) -> Tensor:
        """One step of the decoder and one of the critic's heads. Returns the decoder's loss."""
        torch.manual_seed(step)  # so a resumed fit draws what an unbroken one would
        features = self.roughen(features.to(self.device))
        top, left = torch.randint(self.decoder.shape.grid - self.window + 1, (2,)).tolist()
        target = square(target.to(self.device), top * PATCH, left * PATCH, self.window * PATCH)
        deep = step >= DEEP_FROM * steps
        # On so few tokens, a CPU's fused attention has a very slow backward pass in bfloat16.
        with devices.autocast(self.device, bf16), sdpa_kernel(SDPBackend.MATH):
            layout = self.decoder.train().layout(features)
            image = self.decoder.paint(square(layout, top, left, self.window))
            perceptual, adversarial, hinge = self.critic(limited(image), target, deep)
        loss = F.l1_loss(image, target) + perceptual + ADVERSARIAL_WEIGHT * step / steps * adversarial
        loss.backward(inputs=list(self.decoder.parameters()))
        hinge.backward()
        share = min((step + 1) / WARMUP, 2 * (1 - step / steps), 1)  # it falls to 0 over the second half
        for optimizer in self.scheduled:
            optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
        with devices.autocast(self.device, bf16):  # for Muon's matrix products
            for optimizer in self.optimizers:
                optimizer.step()
        self.nets.zero_grad()
        return loss.detach()


def psnr(decoded: Tensor, pixels: Tensor) -> float:
    return -10 * F.mse_loss(decoded / 255, pixels / 255).clamp_min(1e-10).log10().item()


def reconstruct(decoder: Decoder, features: Tensor) -> Tensor:
    return torch.cat([decoder.pixels(part) for part in features.split(16)])


def scores(
    decoder: Decoder, features: Tensor, pixels: Tensor, judge: pretrained.Extractor
) -> dict[str, float]:
    """PSNR favours blur. The cosine distance between the judge's features of a pair hardly sees colour."""
    decoded = reconstruct(decoder, features)
    distances = [
        1 - F.cosine_similarity(judge(part)["pool"], judge(real)["pool"])
        for part, real in zip(decoded.split(16), pixels.split(16), strict=True)
    ]
    return {"psnr": psnr(decoded, pixels), "feature_distance": torch.cat(distances).mean().item()}


def error_of(score: dict[str, float]) -> float:
    """Both scores as one: the pixels' squared error times the distance."""
    return 10 ** (-score["psnr"] / 10) * score["feature_distance"]


@exclusive("cache")
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps", "batch", "width", "depth")
    require(config.width % 32 == 0, f"--width must be a multiple of 32, not {config.width}")
    require(WORLD == 1, "decode.py runs in one process: start it without torchrun")
    cache = Cache(config.cache)
    path = config.cache / decoders.FILE
    settings = f"--steps {config.steps} --batch {config.batch} --width {config.width} --depth {config.depth}"
    saved = Unfinished(config.cache, settings)
    advice = "Pass --overwrite to replace it"
    require(config.overwrite or saved.step or not path.exists(), f"{path} exists. {advice}")
    device = devices.setup()
    pairs = Pairs(cache, config.images, config.batch)
    judge = pretrained.pooled(JUDGE, None, device)  # a failed download should not wait for the end
    fit = Fit(cache, config.width, config.depth, device)
    saved.begin(fit.nets, fit.optimizers)

    decoder = fit.decoder

    with Stop() as stop, cli.progress("fit decoder", config.steps, saved.step) as bar:
        for step in range(saved.step + 1, config.steps + 1):
            loss = fit.update(*pairs.draw(step - 1), step - 1, config.steps, config.bf16)
            bar.update()
            due = step % SAVE_EVERY == 0 or step == config.steps
            if due:
                score = scores(decoder.eval(), *pairs.held_out(WATCHED), judge)
                cli.say("step {}, held out: PSNR {:.1f} dB, distance {:.3f}".format(step, *score.values()))
                saved.keep_if_best(decoder, step, error_of(score))
                decoder.save_reconstructions(saved.preview(step), *pairs.held_out(10))
            if due or stop.received:
                require(loss.isfinite(), f"the decoder's loss became non-finite by step {step}")
                saved.save(fit.nets, fit.optimizers, step)
                if stop.received:
                    stop.exit(step)

    kept = config.steps
    if error_of(scores(decoder.eval(), *pairs.held_out(WATCHED), judge)) > CLEARLY_WORSE * saved.best_error:
        kept = saved.best_step
        cli.say(f"keeping the weights of step {kept}, which do clearly better on held-out images")
        decoder.load_state_dict(saved.best_weights)
    decoder.steps = config.steps
    for parameter in decoder.parameters():
        parameter.data.copy_(parameter.half())  # which halves its file
    result = scores(decoder, *pairs.held_out(), judge)
    sheet = config.cache / "reconstructions.png"
    decoder.save_reconstructions(sheet, *pairs.held_out(10))
    decoder.save(path, cache.encoder)
    saved.path.unlink()
    return result | {"step": kept, "held_out": len(pairs.held_rows), "decoder": path, "sheet": sheet}


if __name__ == "__main__":
    cli.run(main, Config)
