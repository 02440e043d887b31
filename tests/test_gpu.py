"""The pipeline on a CUDA or MPS device, against the CPU."""

import gc
from pathlib import Path

import common
import numpy as np
import pytest
import torch
from helpers import OFFICIAL, call, make_photos, random_model

import decode
import encode
import fid
import geometry
import nanorit
import sample
import train
from model import SIZES
from support import devices, memory
from support.batches import Batches
from support.cache import Cache
from support.checkpoint import Checkpoint, Spec
from support.monitor import Meter
from support.run import State

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def on_both(monkeypatch):
    """The CPU's result, then the GPU's. The GPU stays chosen."""

    def run(work):
        cpu = work("cpu")
        monkeypatch.delenv("NANORIT_DEVICE")
        return cpu, work("gpu")

    torch.compiler.reset()
    return run


def state_of(model, cache, device, config):
    spec = Spec(model.shape, cache.classes, cache.encoder, cache.size, shift=4.9)
    start = Checkpoint(model, spec, cache.stats, None).to(device)
    if config.tune == "light":
        train.freeze_matrices(model)
    state = State(start, train.make_optimizers(model, config.optimizer, 1e-4), train.EMA_DECAYS)
    state.net = train.distribute(model, config.compile, config.checkpoint_activations)
    return state


def all_rows(cache, batch, micro_batch):
    return Batches(cache, np.arange(len(cache)), batch, micro_batch, 0, train.LABEL_DROPOUT)


def distance(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def latents(*flags):
    return np.load(call(sample, *OFFICIAL, "--steps", 5, "--latents", *flags)["out"] / "latents.npy")


@pytest.mark.parametrize("solver", ["heun", "geork2"])
def test_samples_match(on_both, solver):
    exact, ours = on_both(lambda _: latents("--solver", solver, "--num", 4, "--no-bf16"))
    assert distance(ours, exact) < 1e-3
    assert distance(latents("--solver", solver, "--num", 4), exact) < 0.1


@needs_cuda
def test_compiled_samples_match(on_both, monkeypatch):
    monkeypatch.setattr(sample, "COMPILE_FROM", 1)
    monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", True)
    exact, ours = on_both(lambda _: latents("--num", 5, "--batch", 3))
    assert distance(ours, exact) < 0.1


def test_the_default_update_matches(on_both, cache):
    def gradient(where):
        device = devices.setup()
        config = train.Config(bf16=where == "gpu")
        state = state_of(random_model(channels=24), Cache(cache), device, config)
        batches = all_rows(Cache(cache), 8, 4).draw(0)
        with pytest.MonkeyPatch.context() as patch:  # each kind of device has a generator of its own
            patch.setattr(train, "noise_like", lambda x, _: x.flip(2))
            train.update(state, batches, 1, config, Meter())
        moments = state.optimizers[0].state.values()
        return torch.cat([one["exp_avg"].flatten() for one in moments]).cpu()

    exact, ours = on_both(gradient)
    assert distance(ours, exact) < 0.05


@pytest.mark.slow
def test_features_scores_and_geometry_match(on_both):
    photos = make_photos(Path("photos"), {"a": 20, "b": 20})

    def measure(where):
        call(encode, "--images", photos, "--size", 32, "--out", where)
        scores = call(fid, photos / "a", photos / "b", "--features", "dinov2-s", "--size", 32)
        flags = "--size", 32, "--components", 8, "--spaces", "pixel", "dinov2-s", "--out", f"{where}-geometry"
        shape = call(geometry, "--images", photos, *flags)
        return Cache(Path(where)).read(np.arange(40)).float(), scores["frechet"], shape["dinov2-s"]

    exact, ours = on_both(measure)
    assert distance(ours[0], exact[0]) < 1e-3
    assert ours[1] == pytest.approx(exact[1], rel=1e-3)
    assert ours[2]["effective_rank"] == pytest.approx(exact[2]["effective_rank"], rel=1e-3)


def test_the_python_interface_matches(on_both, pipeline):
    def pictures(where):
        nanorit.load(pipeline / "run").save(where)
        rit = nanorit.load(where)
        [drawn] = rit.sample(num=1, steps=3, bf16=False)
        varied = rit.vary(drawn, num=1, steps=3, bf16=False)
        return np.array([drawn, *varied, *rit.decode(rit.encode(drawn))], float)

    exact, ours = on_both(pictures)
    assert np.abs(ours - exact).mean() < 0.5


def test_the_pipeline_trains_and_resumes(pipeline, monkeypatch):
    monkeypatch.delenv("NANORIT_DEVICE")
    call(encode, "--images", pipeline / "photos", "--size", 32)
    assert call(decode, "--steps", 100)["psnr"] > 10
    flags = "--model", "nano", "--batch", 8, "--no-compile", "--optimizer", "muon", "--steps"
    first, resumed = (call(train, *flags, steps) for steps in (100, 200))
    assert resumed["loss"] < first["loss"]
    assert resumed["loss"] == pytest.approx(call(train, *flags, 200, "--out", "whole")["loss"], rel=0.1)
    assert Path("out/run/copies.png").exists() and Path("out/run/previews/0000200.png").exists()


@needs_cuda
@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("size, tune", [*((size, "all") for size in SIZES), ("xl", "light")])
def test_the_memory_table_covers_the_peak(size, tune, checkpointed, monkeypatch):
    monkeypatch.delenv("NANORIT_DEVICE")
    device, images = devices.setup(), 16
    config = train.Config(tune=tune, checkpoint_activations=checkpointed, compile=False)
    gc.collect()
    before = torch.cuda.memory_allocated()
    model, spec = common.synthetic(size, 16, device)
    if train.micro_batch(config, spec.shape, device) < images:
        pytest.skip("the card is too small")
    cache = common.noise_cache(Path("cache"), 32, 16)
    state = state_of(model, cache, device, config)
    torch.cuda.reset_peak_memory_stats()
    for step in range(2):
        train.update(state, all_rows(cache, 2 * images, images).draw(step), 1, config, Meter())
    peak = torch.cuda.max_memory_allocated() - before
    each = memory.image_bytes(spec.shape, device, checkpointed, bf16=True, compiled=False)
    expected = memory.fixed_bytes(spec.shape, tune) + images * each
    print(f"{size}, {tune}, checkpointed {checkpointed}: {peak / 1e9:.2f} GB, table {expected / 1e9:.2f} GB")
    del state, model
    torch.cuda.empty_cache()
    assert 0.4 * expected < peak < expected + 0.2e9  # the libraries have workspaces of their own
