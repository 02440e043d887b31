"""Other people's frozen networks: any timm model, the FID's Inception, and Stable Diffusion's VAE."""

__lazy_modules__ = ["timm"]  # which takes seconds to import

import hashlib
import io
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from support import download, pth
from support.errors import reading, require
from support.files import fingerprint

# 8-bit images to "pool", and with Inception to "spatial" and "logits" too.
Extractor = Callable[[Tensor], dict[str, Tensor]]
FIDELITY = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0"
INCEPTION_URL = f"{FIDELITY}/weights-inception-2015-12-05-6726825d.pth"
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
PUBLISHED_ENCODERS = {"7dab8dcb", "b640e0ba"}  # the fingerprints of DINOv2-S and DINOv2-B
FD_DINOV2 = "vit_large_patch14_dinov2.lvd142m"
VAE = "stabilityai/sd-vae-ft-mse"


@cache
def outline(name: str) -> Any:
    """A timm model without weights, to look at before anything is downloaded."""
    require(full_name(name), f"timm has no pretrained model called {name}")
    with torch.device("meta"):
        return timm.create_model(name)


def has_plain_patches(vit: Any) -> bool:
    return isinstance(vit.patch_embed, timm.layers.PatchEmbed)


def frozen(name: str, weights: Path | None = None, **options: Any) -> Any:
    """A timm model without its classifier."""
    if weights is None:
        empty = outline(name)
        size = f"{sum(parameter.nbytes for parameter in empty.parameters()) / 1e6:.0f} MB"
        weights = download.from_hub(empty.pretrained_cfg["hf_hub_id"], "model.safetensors", size)
    source = {"file": weights, "custom_load": False}  # AugReg's loader would expect JAX's format
    with reading(weights, f"the weights of {name}"):
        model = timm.create_model(name, True, pretrained_cfg_overlay=source, num_classes=0, **options)
    return model.eval().requires_grad_(False)


def unless_published(vit: Any) -> str:
    """What to add to an encoder's name, so that other weights never pass for the published ones."""
    weights = vit.state_dict()
    digest = fingerprint(weights[key] for key in weights if key != "pos_embed")  # which follows the size
    return "" if digest in PUBLISHED_ENCODERS else f" with weights {digest}"


def normalize(image: Tensor, model: Any) -> Tensor:
    """Pictures in [0, 1], (B, 3, height, width), to the scale that this timm model was trained on."""
    mean, std = (image.new_tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return (image - mean) / std


def full_name(name: str) -> str:
    """resnet50 and resnet50.a1_in1k are one network. Empty if timm has no such weights."""
    architecture = name.partition(".")[0]
    settings = timm.get_pretrained_cfg(architecture)
    if name == architecture and settings:
        name = f"{architecture}.{settings.tag}"
    return name if name in timm.list_pretrained(f"{architecture}.*") else ""


def pooled(name: str, weights: Path | None, device: torch.device) -> Extractor:
    """A timm model's features of the whole picture, resized to its input."""
    model = frozen(name, weights).to(device)

    def extract(pixels: Tensor) -> dict[str, Tensor]:
        image = pixels.to(device).permute(0, 3, 1, 2) / 255
        image = F.interpolate(image, model.pretrained_cfg["input_size"][1:], mode="bicubic", antialias=True)
        return {"pool": model(normalize(image, model))}

    return extract


def fd_dinov2(weights: Path | None, device: torch.device) -> Extractor:
    """The [CLS] token of ViT-L as dgm-eval takes it (Stein et al., 2023), from Meta's own code."""
    vit = frozen(FD_DINOV2, weights)
    cls = vit.pos_embed[:, :1]
    patches = vit.pos_embed[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
    # timm would shrink the positions with antialiasing, and to exactly 16.
    patches = F.interpolate(patches, scale_factor=16.1 / 37, mode="bicubic")
    vit.set_input_size(224)
    vit.pos_embed = torch.nn.Parameter(torch.cat([cls, patches.flatten(2).mT], dim=1), requires_grad=False)
    vit.to(device)

    def extract(pixels: Tensor) -> dict[str, Tensor]:
        resized = [
            Image.fromarray(one).resize((224, 224), Image.Resampling.BICUBIC) for one in pixels.numpy()
        ]
        image = torch.from_numpy(np.array(resized)).to(device).permute(0, 3, 1, 2) / 255
        return {"pool": vit.forward_features(normalize(image, vit))[:, 0]}

    return extract


def inception(weights: Path | None, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    advice = "Get the file elsewhere and pass --weights PATH, or score with --features dinov2-b"
    weights = weights or download.from_url(INCEPTION_URL, "96 MB", advice, INCEPTION_SHA256)
    with reading(weights, "Inception weights"):
        # torch-fidelity would run any code in the file. So of an unknown one, it gets just the tensors.
        clean = io.BytesIO(weights.read_bytes())
        if hashlib.sha256(clean.getvalue()).hexdigest() != INCEPTION_SHA256:
            clean = io.BytesIO()
            torch.save(pth.load(weights)[0], clean)
            clean.seek(0)
        net = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], clean)
    for unit in [module for module in net.eval().modules() if hasattr(module, "bn")]:
        unit.conv = torch.nn.utils.fuse_conv_bn_eval(unit.conv, unit.bn)  # the same result, in one pass
        unit.bn = torch.nn.Identity()
    net.to(device, memory_format=torch.channels_last)
    mixed_6: list[Tensor] = []  # TensorFlow's mixed_6/conv
    net.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: mixed_6.append(output))

    def extract(pixels: Tensor) -> dict[str, Tensor]:
        pool, logits = net(pixels.to(device).permute(0, 3, 1, 2))
        spatial = mixed_6.pop()[:, :7].permute(0, 2, 3, 1).flatten(1)
        return {"pool": pool, "logits": logits, "spatial": spatial}

    return extract


def sd_vae(device: torch.device) -> Callable[[Tensor], Tensor]:
    """8-bit images to the posterior's mean, scaled as latent diffusion sees it."""
    require(find_spec("diffusers"), "the sd-vae space needs `pip install diffusers`")
    from diffusers import AutoencoderKL

    download.from_hub(VAE, "config.json", "1 kB")
    weights = download.from_hub(VAE, "diffusion_pytorch_model.safetensors", "335 MB")
    vae = AutoencoderKL.from_pretrained(weights.parent, low_cpu_mem_usage=False).to(device)

    def embed(pixels: Tensor) -> Tensor:
        image = pixels.to(device).permute(0, 3, 1, 2) / 127.5 - 1
        return vae.encode(image).latent_dist.mean * vae.config.scaling_factor

    return embed
