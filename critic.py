"""The losses that make a decoder sharp. Both look at a picture through frozen DINOv2-S.

The perceptual loss asks for the photo's own features. The adversarial one asks for features that small heads
cannot tell from those of photos, which restores the texture that an average would blur.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from encode import Encoder, normalize

LAYERS = [2, 5, 8, 11]  # the blocks whose outputs are compared
CLS_WEIGHT = 0.25


class Critic(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder = Encoder("dinov2-s", size)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(self.encoder.vit.embed_dim, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
            for _ in LAYERS
        )

    def features(self, image: Tensor, layers: list[int]) -> Tensor:
        """All tokens after each of these blocks, [CLS] first: (layers, B, tokens, C)."""
        outputs = self.encoder.vit.forward_intermediates(
            normalize(image),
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
        crop = ..., slice(top, top + side), slice(left, left + side)
        layers = LAYERS if deep else LAYERS[:1]
        fake = self.features(image[crop], layers)
        real = self.features(target[crop], layers)
        perceptual = F.mse_loss(fake, real) + CLS_WEIGHT * F.mse_loss(fake[-1, :, 0], real[-1, :, 0])
        hinge = F.relu(1 + self.realness(fake.detach())).mean() + F.relu(1 - self.realness(real)).mean()
        return perceptual, -self.realness(fake).mean(), hinge
