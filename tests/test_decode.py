"""The decoders, and fitting one."""

import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import ROOT, call, make_photos

import decode
import encode
import support.decoder_fit
from support import decoders
from support.cache import Cache
from support.decoder_fit import Pairs
from support.decoders import ConvDecoder, DecoderShape
from support.errors import UserError


@pytest.fixture
def bare(pipeline):
    shutil.copytree(pipeline / "cache", "cache", ignore=shutil.ignore_patterns("decoder.*", "fit", "*.png"))
    return Cache(Path("cache"))


@pytest.mark.slow
def test_the_fitted_decoder_beats_the_mean_image_even_after_the_images_move():
    pixels = np.load(ROOT / "assets/fashion-test.npz")["images"][:200]
    np.savez("a.npz", pixels)
    call(encode, "--images", "a.npz", "--size", 32, "--no-flip")
    np.savez("b.npz", pixels[::-1])
    Path("a.npz").unlink()
    with pytest.raises(UserError, match="--images"):
        call(decode)
    flags = "--images", "b.npz", "--width", 64, "--steps"
    untrained = call(decode, *flags, 1)
    with pytest.raises(UserError, match="--overwrite"):
        call(decode, *flags, 100)
    fitted = call(decode, *flags, 100, "--overwrite")
    assert fitted["psnr"] > -10 * np.log10((pixels / 255).var(axis=0).mean()) + 1
    assert fitted["feature_distance"] < 0.8 * untrained["feature_distance"] and fitted["step"] == 100


def test_an_interrupted_fit_resumes_bit_identical(bare, monkeypatch):
    monkeypatch.setattr(decode, "SAVE_EVERY", 2)  # so it resumes in the second of three lots
    monkeypatch.setattr(support.decoder_fit, "POOL_BYTES", 8 * 3 * 32**2)
    monkeypatch.setattr(support.decoder_fit, "LEAST_ROUND", 1)
    flags, path = ("--steps", 5, "--width", 32, "--batch", 4), Path("cache", decoders.FILE)
    call(decode, *flags)
    whole = path.read_bytes()
    path.unlink()
    update, steps = decode.Fit.update, []

    def interrupted_once(self, features, target, step, *rest):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return update(self, features, target, step, *rest)

    monkeypatch.setattr(decode.Fit, "update", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        call(decode, *flags)
    assert [preview.name for preview in Path("cache/fit").glob("*.png")] == ["0000002.png"]
    with pytest.raises(UserError, match="unfinished fit with --steps 5"):
        call(decode, "--steps", 6)
    call(decode, *flags)
    assert steps == [0, 1, 2, 3, 2, 3, 4] and path.read_bytes() == whole


def test_overwrite_never_discards_an_unfinished_fit(pipeline, monkeypatch, at_call):
    shutil.copytree(pipeline / "cache", "cache")
    monkeypatch.setattr(decode, "SAVE_EVERY", 1)
    calls = at_call(decode.Fit, "update", 3, Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        call(decode, "--steps", 3, "--width", 32, "--overwrite")
    for flags in ([], ["--overwrite"]):
        with pytest.raises(UserError, match="unfinished fit with .*, at step 2") as refusal:
            call(decode, *flags)
    call(decode, *re.search("with (.*), at", str(refusal.value))[1].split())
    assert len(calls) == 4


def test_lots_are_bounded_and_pair_every_training_image_with_its_own_features(bare, pipeline, monkeypatch):
    monkeypatch.setattr(support.decoder_fit, "POOL_BYTES", 8 * 3 * 32**2)
    monkeypatch.setattr(support.decoder_fit, "LEAST_ROUND", 1)
    pairs, seen = Pairs(bare, pipeline / "photos", batch=8), set()
    encoder, stored = (
        encode.Encoder("dinov2-s", 32),
        bare.read(np.arange(24).repeat(2), np.arange(48) % 2 == 1),
    )
    for step in range(36):
        features, target = pairs.draw(step)
        assert len(pairs.pixels) <= 8
        seen |= set((torch.cdist(features.flatten(1), stored.float().flatten(1)).argmin(dim=1) // 2).tolist())
        if step % 4 == 0:
            pixels = (target * 255).round().byte().permute(0, 2, 3, 1)
            torch.testing.assert_close(encoder(pixels), features, atol=0.02, rtol=0.01)
    assert seen == set(range(24)) - set(pairs.held_rows) and len(pairs.held_rows) == 1


@pytest.mark.slow
def test_a_large_picture_is_fitted_on_windows_that_line_up(monkeypatch):
    monkeypatch.setattr(decode, "WINDOW", 1)
    monkeypatch.setattr(decode, "FEATURE_NOISE", 0)
    call(encode, "--images", make_photos(Path("photos"), {"a": 2}), "--size", 48)
    fit, windows = decode.Fit(Cache(Path("cache")), 32, 1, torch.device("cpu")), []
    numbers = torch.arange(9.0).view(1, 1, 3, 3)  # each token and its pixels carry the same number
    target = numbers.repeat_interleave(16, 2).repeat_interleave(16, 3).expand(1, 3, -1, -1)
    monkeypatch.setattr(fit.decoder, "layout", lambda features: numbers.expand(1, 32, -1, -1))
    fit.decoder.convolutions.register_forward_pre_hook(
        lambda _, inputs: windows.append(inputs[0].unique().item())
    )
    fit.critic.register_forward_pre_hook(lambda _, inputs: windows.append(inputs[1].unique().item()))
    for step in range(8):
        fit.update(torch.zeros(1, 10, 384), target, step, 100, bf16=False)
    assert windows[::2] == windows[1::2] and len(set(windows)) > 3


def test_a_bfloat16_fit_starts_as_a_float32_one_does(bare, pipeline, bf16_cpu):
    batch = Pairs(bare, pipeline / "photos", batch=2).draw(0)
    exact, rough = (
        decode.Fit(bare, 32, 1, torch.device("cpu")).update(*batch, 0, 9999, bf16) for bf16 in (False, True)
    )
    assert 0 < abs(rough - exact) < 0.05 * exact


def test_a_flat_layout_paints_no_grid():
    torch.manual_seed(0)
    decoder = ConvDecoder(DecoderShape(24, 10, 32, 1)).eval()
    for name, buffer in decoder.named_buffers():
        if name.endswith("noise"):
            buffer.zero_()
    centre = decoder.paint(torch.randn(1, 32, 1, 1).expand(-1, -1, 10, 10))[0, :, 64:96, 64:96]
    assert centre.std(dim=(1, 2)).max() < 1e-5


def test_a_picture_does_not_depend_on_its_batch(pipeline):
    decoder, features = (
        decoders.read(pipeline / "cache" / decoders.FILE, "dinov2-s", 32),
        torch.randn(3, 5, 384),
    )
    torch.testing.assert_close(decoder(features)[2:], decoder(features[2:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_fit_that_collapses_ends_on_its_best_weights(bare, monkeypatch, interrupted):
    monkeypatch.setattr(decode, "SAVE_EVERY", 1)
    update, good, stops = decode.Fit.update, {}, [2] * interrupted

    def collapsing(self, features, target, step, *rest):
        if step in stops:
            raise KeyboardInterrupt(stops.pop())
        loss = update(self, features, target, step, *rest)
        if step == 0:
            good.update({key: value.half() for key, value in self.decoder.named_parameters()})
        else:
            self.decoder.convolutions[-1].smooth.bias.data += 100  # every picture is white
        return loss

    monkeypatch.setattr(decode.Fit, "update", collapsing)
    flags = "--steps", 3, "--width", 32, "--batch", 2
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            call(decode, *flags)
    result = call(decode, *flags)
    kept = decoders.read(result["decoder"], "dinov2-s", 32)
    assert result["step"] == 1 and all(
        value.equal(good[key].float()) for key, value in kept.named_parameters()
    )


def test_the_critic_cannot_outweigh_the_pixels_by_more_than_its_limit():
    image = torch.rand(2, 3, 8, 8, requires_grad=True)
    (pixel,) = torch.autograd.grad(torch.nn.functional.l1_loss(image, image.detach() + 1), image)
    push = torch.tensor([1e3, 1e-3]).view(2, 1, 1, 1).expand_as(image)
    (critic,) = torch.autograd.grad(decode.limited(image), image, push)
    assert critic[0].norm() / pixel[0].norm() == pytest.approx(decode.CRITIC_LIMIT, rel=1e-3)
    assert critic[1].equal(push[1])


def test_flat_art_has_no_texture_and_grain_has():
    flag = torch.zeros(3, 96, 96)
    flag[0, :, 30:60] = 1
    grain = torch.randint(256, (3, 96, 96), generator=torch.Generator().manual_seed(0)) / 255
    assert decode.texture(torch.stack([flag, grain])).tolist() == pytest.approx([0, 1], abs=0.01)


def test_roughened_features_are_nearer_to_the_real_ones_than_noisy_ones_are(bare):
    fit, real = decode.Fit(bare, 32, 1, torch.device("cpu")), bare.read(np.arange(24).repeat(20)).float()
    error = (bare.stats.standardize(fit.roughen(real)) - bare.stats.standardize(real)).square().mean()
    assert 0.01 < error < 0.5 * decode.FEATURE_NOISE**2 / 3  # the last is the noise's own mean square
