"""Against numbers from the official code (tests/golden), through the product's own loaders and functions."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import GOLDEN, TINY, TINY_DECODER, TINY_ENCODER, TINY_STATS
from safetensors import safe_open
from safetensors.torch import load_file

import flow
import sample
from encode import Encoder
from model import SIZES, RiT, Shape, position_table, rope_table
from support import checkpoint, decoders, official
from support.images import Images

GOLD = load_file(GOLDEN / "rit_tiny_expected.safetensors")
DECODED = load_file(GOLDEN / "rae_decoder_tiny_expected.safetensors")
CASES = json.loads(safe_open(GOLDEN / "rit_tiny_expected.safetensors", "pt").metadata()["cases"])
XL_SHIFT = flow.shift_for(256, 384)


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=tolerance, rtol=1e-5)


def state(cls, patches):
    return torch.cat([cls[:, None], patches.flatten(2).mT], dim=1)


def gold(cls, patches):
    return state(GOLD[cls], GOLD[patches])


def tiny(weights="ema"):
    return checkpoint.load(str(TINY), weights, TINY_STATS)


def run_case(name):
    case, loaded = CASES[name], tiny()
    spec = replace(loaded.spec, shift=case["shift"], prediction=case["pred"])
    config = sample.Settings(
        solver=case["method"], steps=case["steps"], schedule=case["schedule"], bf16=False
    )
    config = replace(config, guidance=case["cfg"], cls_guidance=case["cfg_cls"])
    config = replace(config, interval=case["interval"], cls_interval=case["interval_cls"])
    noise = gold("sample.noise_cls", "sample.noise")
    noise = sample.couple(noise) if case["coupled"] else noise
    return sample.generate(loaded.model, spec, noise, GOLD["sample.y"], config)[0]


@pytest.mark.parametrize(
    "weights, key", [("ema", "forward"), ("raw", "forward.model"), ("ema2", "forward.model_ema2")]
)
def test_forward_parity(weights, key):
    output = tiny(weights).model(gold("forward.cls", "forward.z"), GOLD["forward.t"], GOLD["forward.y"])
    close(output, gold(f"{key}.out_cls", f"{key}.out_patch"))


def test_layer_by_layer_parity():
    model = tiny().model
    tokens, condition = model.embed(gold("forward.cls", "forward.z"), GOLD["forward.t"], GOLD["forward.y"])
    close(tokens, GOLD["trace.tokens"])
    for index, output in enumerate(model.layers(tokens, condition, GOLD["forward.y"])):
        close(output, GOLD[f"trace.block{index}"][:, -17:])


def test_position_table_parity():
    close(position_table(16, 1152)[0, GOLD["xl.pos_embed_index"]], GOLD["xl.pos_embed_rows"])
    cos, sin = rope_table(16, 72, unrotated=33)[:, :, 0].unbind(1)
    close(cos, GOLD["xl.rope_cos"])
    close(sin * torch.tensor([-1, 1] * 36), GOLD["xl.rope_sin"])  # they keep the sign out of the table


@pytest.mark.parametrize("variant", ["x", "x_coupled", "v"])
def test_loss_and_gradient_parity(variant):
    model, noise = tiny().model, gold("loss.noise_cls", "loss.noise")
    noise = sample.couple(noise) if variant == "x_coupled" else noise
    inputs = model, gold("loss.cls", "loss.z0"), GOLD["loss.y"], GOLD["loss.t"], noise
    close(flow.flow_loss(*inputs, 0, variant[0]), GOLD[f"loss.{variant}.patch"])
    loss = flow.flow_loss(*inputs, 0.2, variant[0])
    close(loss, GOLD[f"loss.{variant}.total"])
    loss.backward()
    close(
        torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().float(),
        GOLD[f"loss.{variant}.grad_norm"],
    )


@pytest.mark.parametrize(
    "key, shift", [("xl", XL_SHIFT), ("tiny", flow.shift_for(16, 24)), ("s50", 50), ("s0p02", 0.02)]
)
def test_training_time_parity(key, shift):
    close(flow.training_times(GOLD["time.u"], shift), GOLD[f"time.t_{key}"])


@pytest.mark.parametrize("name", ["uniform", "cosine", "logsnr_uniform", "edm", "power2", "time_shift"])
def test_time_grid_parity(name):
    close(sample.time_grid(name, 5, XL_SHIFT), GOLD[f"schedule.{name}"].float())


def test_default_time_grid_parity():
    close(sample.time_grid("time_shift", 25, XL_SHIFT), GOLD["schedule.time_shift_k25"])
    close(sample.time_grid("time_shift", 5, tiny().spec.shift), GOLD["schedule.time_shift_tiny"])


@pytest.mark.parametrize("name", sorted(set(CASES) - {"cls_scale_ignored"}))
def test_sampling_parity(name):
    close(run_case(name), gold(f"sample.{name}.cls", f"sample.{name}.patch"))


def test_cls_guidance_works_alone_where_the_official_code_ignores_it():
    assert (run_case("cls_scale_ignored")[:, 0] - GOLD["sample.cls_scale_ignored.cls"]).abs().max() > 0.01


def test_decoder_parity():
    decoder = decoders.read(TINY_DECODER, TINY_ENCODER, 64)
    close(decoder(torch.cat([torch.zeros(2, 1, 24), DECODED["tokens"]], dim=1)), DECODED["image"])


def test_noise_to_pixels_parity():
    raw = tiny().stats.restore(run_case("heun_cfg3p7_coupled"))
    decoder = decoders.read(TINY_DECODER, TINY_ENCODER, 64)
    close(raw[:, 1:], DECODED["latent_tokens"])
    close(decoder(raw), DECODED["latent_image"])
    difference = (decoder.pixels(raw).int() - DECODED["latent_image_uint8"]).abs()
    assert difference.max() <= 1 and difference.float().mean() < 1e-3


@pytest.mark.slow
def test_crop_and_encoder_parity():
    expected = load_file(GOLDEN / "encoder_expected.safetensors")
    _, pixels = Images(GOLDEN).read([0, 1], 256)
    assert torch.equal(pixels.permute(0, 3, 1, 2), expected["crop"])
    close(Encoder("dinov2-s", 256)(pixels), state(expected["cls"], expected["patch"]), 1e-3)


def layout(name):
    stored = json.loads((GOLDEN / name).read_text())
    return {key: torch.zeros(()).expand(shape) for key, shape in stored["tensors"].items()}, stored


def test_xl_layout_parity():
    """Loading is strict, so a key or shape that differs on either side raises."""
    tensors, stored = layout("rit_xl_layout.json")
    model, _ = checkpoint.build(*official.convert_rit(tensors), "xl")
    assert model.shape == Shape(384, 16, 1000, **SIZES["xl"])
    ours = checkpoint.blank(model.shape)
    assert len(ours.state_dict()) == stored["num_tensors"]
    assert sum(p.numel() for p in ours.parameters()) == stored["num_trainable"]


def test_xl_decoder_layout_parity():
    tensors, stored = layout("rae_decoder_xl_layout.json")
    decoder = decoders.from_weights(*official.convert_decoder(tensors, 16))
    assert sum(t.numel() for t in decoder.state_dict().values()) == stored["num_parameters"]
    assert (decoder.shape.heads, decoder.shape.depth, decoder.shape.inner) == (16, 28, 4096)


def test_initialisation_follows_the_official_recipe():
    torch.manual_seed(0)
    for name, p in RiT(Shape(64, 4, 100, **SIZES["nano"])).named_parameters():
        if name.endswith("bias") or "modulation" in name or name.startswith("patch_out"):
            assert not p.any(), name
        elif "norm" in name:
            assert (p == 1).all(), name
        else:
            std = 0.02 if name.startswith(("time", "labels", "context")) else np.sqrt(2 / sum(p.shape))
            assert p.std().item() == pytest.approx(std, rel=0.15), name
