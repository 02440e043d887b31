"""The published weights: where they live, and how the official files map onto our modules."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flow import Stats
from model import SIZES, Shape, position_table
from support import download, pth
from support.download import Remote
from support.errors import reading, require

GITHUB = "https://raw.githubusercontent.com/lezhang7/RiT/08a2022adeb5784d9cddd6a8be807eb3b2b556c7"
STATS_URL = f"{GITHUB}/stats/RAE_DINOv2_small/normalization_stats.pt"
STATS_SHA256 = "9bd23f71922b1448f5a06d9769decd49a8eac9fbb6d0b3d70321e621d9cb3607"
XL = Shape(channels=384, grid=16, classes=1000, **SIZES["xl"])
XL_FILE = "le723z/RiT", "checkpoint-last.pth"
RAE = "nyu-visionx/RAE-collections"
DECODERS = {  # (encoder, size): a file of that repository
    ("dinov2-s", 256): "decoders/dinov2/wReg_small/ViTXL_n08/model.pt",
    ("dinov2-b", 256): "decoders/dinov2/wReg_base/ViTXL_n08/model.pt",
}
DECODER_HEADS = {1152: 16, 48: 4}  # by width, since no shape shows it: ViT-XL, and the tests' miniature
WEIGHT_SETS = {"ema": "model_ema1", "ema2": "model_ema2", "raw": "model"}
ADVICE = "Get the file elsewhere and pass {}, or try `python demo.py`, which needs no released weights"

RIT_NAMES = {  # applied in order
    "net.": "",
    "pos_embed": "positions",
    "in_context_posemb": "context",
    "t_embedder.mlp": "time",
    "y_embedder.embedding_table.weight": "labels",
    "x_embedder.proj": "patch_in",
    "cls_projectors": "cls_in",
    "mlp.w12": "mlp.up",
    "mlp.w3": "mlp.down",
    "adaLN_modulation.1": "modulation",
    "final_layer.norm_final": "norm",
    "final_layer.linear_cls": "cls_out",
    "final_layer.linear": "patch_out",
    "final_layer.": "",
}
DECODER_NAMES = {
    "decoder_pos_embed": "positions",
    "trainable_cls_token": "cls",
    "decoder_layers": "blocks",
    "decoder_pred": "head",
    "decoder_": "",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def rename(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """It empties `weights`, so that a tensor which is replaced later is freed at once."""
    renamed = {}
    for key in list(weights):
        tensor = weights.pop(key)
        for theirs, ours in names.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor.float()
    return renamed


def convert_rit(official: dict[str, Tensor]) -> tuple[Shape, dict[str, Tensor]]:
    """The shapes tell the architecture; the stored flags cannot be trusted to."""
    weights = rename(official, RIT_NAMES)
    weights["patch_in.weight"] = weights["patch_in.weight"].flatten(1)  # stored as a 1x1 convolution
    width, channels = weights["patch_in.weight"].shape
    depth = sum(key.endswith("norm1.weight") for key in weights)
    shape = Shape(
        channels=channels,
        grid=math.isqrt(weights["positions"].shape[1]),
        classes=len(weights["labels"]) - 1,
        depth=depth,
        width=width,
        heads=width // len(weights["blocks.0.attn.q_norm.weight"]),
        context=weights["context"].shape[1],
        context_start=8 if depth == 28 else depth // 3,  # stored nowhere; true of every official size
        cls="cls_in.weight" in weights,
    )
    return shape, weights


def convert_decoder(official: dict[str, Tensor], grid: int) -> tuple[dict[str, int], dict[str, Tensor]]:
    """The shape and the weights of our ViT decoder."""
    weights = rename(official, DECODER_NAMES)
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    width, channels = weights["embed.weight"].shape
    require(width in DECODER_HEADS, f"the head count of an RAE decoder of width {width} is unknown")
    weights.setdefault("cls", torch.zeros(1, 1, width))  # as the official loader does
    weights.setdefault("positions", position_table(grid, width))
    shape = {
        "channels": channels,
        "grid": math.isqrt(weights["positions"].shape[1]),
        "width": width,
        "depth": sum(key.endswith("norm1.weight") for key in weights),
        "heads": DECODER_HEADS[width],
        "inner": len(weights["blocks.0.mlp.fc1.bias"]),
    }
    return shape, weights


def missing_bytes(weights: str, decoder: bool) -> float:
    """The room that RiT-XL's downloads still need. One at a time takes twice its size."""
    sizes = {Remote(*XL_FILE, WEIGHT_SETS[weights]): 2.71e9}
    if decoder:
        sizes[Remote(RAE, DECODERS["dinov2-s", 256])] = 1.66e9
    missing = {remote: size for remote, size in sizes.items() if not remote.local()}
    begun = sum(remote.bytes_begun() for remote in missing)
    return sum(missing.values()) + max(missing.values(), default=0) - begun


def read_rit(path: Path | None, weights: str) -> tuple[Shape, dict[str, Tensor], dict[str, Any]]:
    """The model's shape and weights, and the flags it was trained with. No path means the released RiT-XL."""
    if path is None:
        tensors, flags = Remote(*XL_FILE, WEIGHT_SETS[weights]).load(ADVICE.format("its path"))
        return *convert_rit(tensors), flags
    with reading(path, "an official RiT checkpoint"):
        tensors, flags = pth.load(path, WEIGHT_SETS[weights])
        return *convert_rit(tensors), flags


def read_stats(path: Path | None) -> Stats:
    path = path or download.from_url(STATS_URL, "0.8 MB", ADVICE.format("--stats PATH"), STATS_SHA256)
    with reading(path, "official feature statistics"):
        stored, _ = pth.load(path)
        mean = torch.cat([stored["mean_cls_token"], stored["mean"].flatten(1).T])
        var = torch.cat([stored["var_cls_token"], stored["var"].flatten(1).T])
        return Stats(mean, var)


def released_decoder(encoder: str, size: int) -> dict[str, Tensor]:
    advice = "Fit one with decode.py, then pass --decoder CACHE/decoder.safetensors"
    require(
        (encoder, size) in DECODERS, f"there is no decoder to download for {encoder} at size {size}. {advice}"
    )
    advice = ADVICE.format("--decoder PATH, or fit a small one with decode.py")
    return Remote(RAE, DECODERS[encoder, size]).load(advice)[0]


def encoder_of(channels: int) -> str:
    """Official files do not name their encoder."""
    return {384: "dinov2-s", 768: "dinov2-b"}.get(channels, f"an encoder of width {channels}")


def has_decoder(encoder: str, size: int) -> bool:
    """Has the released decoder for these features been downloaded?"""
    return (encoder, size) in DECODERS and bool(Remote(RAE, DECODERS[encoder, size]).local())
