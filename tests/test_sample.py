import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import OFFICIAL, ROOT, TINY_DECODER, call, clustered_cache, contents, launch, random_model
from PIL import Image
from timm.data import ImageNetInfo

import flow
import sample
import train
from support import classes
from support.checkpoint import Spec
from support.errors import UserError


@pytest.mark.parametrize("solver, order", [("euler", 1), ("heun", 2), ("midpoint", 2), ("adams", 2)])
def test_order_of_convergence(solver, order):
    """dz/dt = z cos t is solved by z(0) exp(sin t). The grid is uneven."""

    def error(steps):
        times = [(i / steps) ** 1.5 for i in range(steps + 1)]
        return abs(sample.SOLVERS[solver](lambda z, t: z * np.cos(t), 1.0, times) - np.exp(np.sin(1)))

    assert error(200) / error(400) == pytest.approx(2**order, rel=0.1)


@pytest.mark.parametrize("guidance, passes", [(3.7, 81), (1, 49)])
def test_the_unconditional_pass_runs_only_inside_the_interval(guidance, passes):
    model, rows = random_model(), []
    model.blocks[0].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    spec, noise = Spec(model.shape, [], "", 64, flow.shift_for(256, 384)), torch.ones(2, 17, 12)
    assert (
        sample.generate(model, spec, noise, torch.tensor([0, 1]), sample.Settings(guidance=guidance))[1]
        == passes
    )
    assert sum(rows) == 2 * passes


@pytest.mark.slow
def test_batch_and_process_count_do_not_change_the_pictures():
    flags = *OFFICIAL, "--steps", 3, "--num", 7, "--classes", 4, 9, "--latents", "--no-bf16", "--out"
    call(sample, *flags, "a", "--batch", 7)
    call(sample, *flags, "b", "--batch", 1)
    launch("sample.py", *flags, "c", "--batch", 3, "--npz", processes=2)
    call(sample, *flags, "other", "--seed", 1)
    latents, names = np.load("a/latents.npy"), [f"{(4, 9)[i % 2]}/{i:06}.png" for i in range(7)]
    assert latents.shape == (7, 17, 24) and np.abs(latents - np.load("other/latents.npy")).mean() > 0.01
    for out in "bc":
        np.testing.assert_allclose(np.load(f"{out}/latents.npy"), latents, atol=1e-4)
        assert set(contents(Path(out, "images"))) == set(names)
        for name in names:
            np.testing.assert_allclose(
                *(np.array(Image.open(f"{o}/images/{name}"), int) for o in ("a", out)), atol=1
            )
    batch = np.load("c/samples.npz")
    written = {(np.array(Image.open(f"c/images/{name}")).tobytes(), int(name[0])) for name in names}
    assert {(image.tobytes(), y) for image, y in zip(batch["arr_0"], batch["arr_1"], strict=True)} == written


def test_large_sets_are_class_balanced():
    assert set(Counter(classes.choose_labels([], 50_000, ["x"] * 1000)).values()) == {50}
    assert len(set(classes.choose_labels([], None, ["x"] * 1000))) == 16


def test_samples_never_mix_and_nothing_is_deleted():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    flags = *OFFICIAL, "--steps", 1, "--num", 2
    call(sample, *flags, "--out", "mine")
    before = contents(Path("mine"))
    with pytest.raises(UserError, match="already holds"):
        call(sample, *flags, "--out", "mine", "--seed", 1)
    assert contents(Path("mine")) == before and before["notes.txt"] == b"keep"
    assert call(sample, *flags)["out"] != call(sample, *flags)["out"]


def test_class_names_stay_text(tmp_path):
    names = ["../x", "a/b", "a_b", "$x^$", "..", "Cat", "cat", "/abs"]
    clustered_cache(Path("cache"), names, each=1)
    call(train, "--model", "nano", "--batch", 2, "--steps", 1)
    shutil.rmtree("cache")
    before = set(contents(tmp_path))
    call(
        sample, "--decoder", TINY_DECODER, "--steps", 1, "--num", 8, "--classes", *names, "--out", "deep/here"
    )
    new = [
        Path(name)
        for name in set(contents(tmp_path)) - before
        if name.endswith(".png") and "grid" not in name
    ]
    assert {path.parent.parent for path in new} == {Path("deep/here/images")}
    assert len({path.parent.name.lower() for path in new}) == 8


def test_imagenet_classes_by_name_or_number():
    names = ImageNetInfo().label_names()
    queries = "goldfish", "Golden_Retriever", "n01443537", "88", "Carassius auratus"
    assert [classes.find(query, names) for query in queries] == [1, 207, 1, 88, 1]
    assert classes.find("1", ["1", "2"]) == 0
    assert len(set(classes.folder_names(names))) == 1000
    for query, message in (
        ("goldfsh", "Closest names: goldfish"),
        ("crane", "134.*517"),
        ("1000", "0 to 999"),
    ):
        with pytest.raises(UserError, match=message):
            classes.find(query, names)


def test_bfloat16_stays_close_to_float32():
    model, y = random_model(), torch.tensor([0, 1])
    z, t = sample.initial_noise([0, 1], model.shape, 0), torch.tensor([0.1, 0.7])
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(z, t, y)
    assert rough.dtype == torch.float32
    assert 0 < (rough - model(z, t, y)).norm() / rough.norm() < 0.03


@pytest.mark.parametrize("solver", ["heun", "geork2"])
def test_a_cpu_samples_in_bfloat16_only_if_it_has_the_instructions(solver, bf16_cpu, monkeypatch):
    def latents(*flags):
        result = call(sample, *OFFICIAL, "--solver", solver, "--steps", 4, "--num", 2, "--latents", *flags)
        return np.load(result["out"] / "latents.npy")

    exact = latents("--no-bf16")
    assert 0 < np.linalg.norm(latents() - exact) < 0.1 * np.linalg.norm(exact)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": False})
    assert np.array_equal(latents(), exact)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the CPU needs a C++ compiler")
@pytest.mark.slow
def test_compiled_blocks_match_eager_ones():
    results = []
    torch.compiler.reset()
    for compiled in (False, True):
        model = random_model(depth=2, context_start=0)
        if compiled:
            model.compile_blocks()
        output = model(
            sample.initial_noise([0, 1], model.shape, 0), torch.tensor([0.1, 0.7]), torch.tensor([0, 3])
        )
        output.square().mean().backward()
        results.append([output, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_a_run_stores_its_interval_and_a_stored_one_keeps_the_papers(cache):
    flags = "--model", "nano", "--batch", 4, "--steps", 1
    call(train, *flags, "--guidance", 1.5, "--interval", 0, 0.3)

    def passes(run, *more):
        result = call(sample, "--ckpt", run, "--num", 1, "--latents", *grid, *more)
        return result["passes"], result["interval"]

    grid = "--solver", "euler", "--schedule", "uniform", "--steps", 4  # at 0, 0.25, 0.5 and 0.75
    assert passes("out/run") == (6, (0, 0.3))
    assert passes("out/run", "--interval", 0.6, 1) == (5, (0.6, 1))
    assert passes(ROOT / "tests/stored/run") == (7, (0.1, 0.98))
    call(train, "--steps", 2)
    assert passes("out/run") == (6, (0, 0.3))
    call(train, "--interval", 0, 1)
    assert passes("out/run") == (8, (0, 1))
    with pytest.raises(UserError, match="low < high"):
        call(train, "--interval", 1, 0)
