"""Edits of the top level act where they should, and nowhere else. The worked ones are docs/forking.md's."""

import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    TINY_DECODER,
    TINY_STATS,
    call,
    clustered_cache,
    copy_checkout,
    launch,
    random_model,
    random_vit,
    write_cache,
)
from safetensors.torch import load_file

import sample
import train
from support.checkpoint import STATE

PAGE = (ROOT / "docs/forking.md").read_text(encoding="utf-8")
WORKED = re.findall(r"### \d\.[^#]*?```diff\n(.*?)```\s*```sh\n(.*?)```", PAGE, re.DOTALL)
SOLVER, OPTIMISER, DROPOUT, ROUTING, HEAD, VECTOR, ENCODER = (diff for diff, _ in WORKED)
NANO = "--model", "nano", "--batch", 4, "--no-bf16", "--held-out", 0
OURS = {"support", *(path.stem for path in ROOT.glob("[!_]*.py"))}


def make_fork(diff=None, **edits):
    """An edit is a file's stem, with the text to find and its replacement."""
    shutil.rmtree("fork", ignore_errors=True)
    copy_checkout(Path("fork"))
    if diff:
        subprocess.run(
            ["git", "apply", "--unsafe-paths", "--directory=fork"], input=diff, text=True, check=True
        )
    for stem, (old, new) in edits.items():
        source = Path(f"fork/{stem}.py").read_text()
        assert source.count(old) == 1
        Path(f"fork/{stem}.py").write_text(source.replace(old, new))
    return Path("fork").absolute()


@contextmanager
def forked(diff=None, **edits):
    """The fork's modules in place of ours, which spares the start-up of a process."""

    def take_ours():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in OURS}

    def run(script, *flags):
        module = importlib.import_module(script)
        return module.main(module.cli.parse(module.Config, list(map(str, flags))))

    original = take_ours()
    sys.path.insert(0, str(make_fork(diff, **edits)))
    importlib.invalidate_caches()
    try:
        error = importlib.import_module("support.errors").UserError
        yield SimpleNamespace(run=run, module=importlib.import_module, UserError=error)
    finally:
        sys.path.pop(0)
        take_ours()
        sys.modules.update(original)


def unforked(script, *flags):
    return call({"train": train, "sample": sample}[script], *flags)


def latents(run, *flags):
    """`run` is a fork's, or `unforked`."""
    out = run("sample", "--num", 3, "--steps", 4, "--latents", "--no-bf16", *flags)["out"]
    return torch.from_numpy(np.load(out / "latents.npy"))


def difference(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


@pytest.fixture
def base(cache):
    """A run of the unedited code, far enough along for its blocks to matter."""
    call(train, *NANO, "--steps", 8, "--lr", 0.003, "--held-out", 6, "--out", "base")
    return "--ckpt", "base"


def test_the_worked_forks_are_short_and_stay_at_the_top_level():
    assert len(WORKED) == PAGE.count("```diff")
    for index, (diff, _) in enumerate(WORKED):
        assert len(re.findall(r"(?m)^[+-](?![+-])", diff)) < (12 if index < 3 else 25)
        assert all((ROOT / name).parent == ROOT for name in re.findall(r"\+\+\+ b/(.*)", diff))


@pytest.mark.parametrize("diff, commands", WORKED, ids=range(1, len(WORKED) + 1))
def test_a_worked_forks_commands_run(diff, commands, pipeline):
    shutil.copytree(pipeline, "out/demo")
    Path("assets").mkdir()
    np.savez("assets/fashion-test.npz", np.load(ROOT / "assets/fashion-test.npz")["images"][:12])
    quicker = {"decode": ["--steps", 1, "--width", 32], "train": ["--steps", 2], "sample": ["--num", 3]}
    if diff == ENCODER:  # random weights of the new row's model, to spare a download
        quicker["encode"] = ["--weights", random_vit(re.search(r'\+ .*: "(.*)",', diff)[1])[1]]
    with forked(diff) as fork:
        for _, script, *flags in map(shlex.split, commands.splitlines()):
            result = fork.run(script.removesuffix(".py"), *flags, *quicker[script.removesuffix(".py")])
    assert [*result["out"].glob("grid.png"), *result["out"].glob("previews/*.png")]
    if diff == ENCODER:
        spec = json.loads(Path("out/dino/run/run.json").read_text())["spec"]
        assert spec["encoder"].startswith("dino-s")


def test_a_new_solver_is_second_order_and_changes_no_other(base):
    before = latents(unforked, *base)
    with forked(SOLVER) as fork:
        assert torch.equal(latents(fork.run, *base), before)
        assert difference(latents(fork.run, *base, "--solver", "ralston"), before) > 0.01
        ralston = fork.module("sample").ralston
    coarse, fine = (ralston(lambda z, t: z, 1.0, np.linspace(0, 1, steps + 1)) - np.e for steps in (50, 100))
    assert coarse / fine == pytest.approx(4, rel=0.05)


def test_another_optimiser_decays_only_the_matrices_and_resumes_no_adamw_run(base):
    """In the first step, the blocks' gates are shut, so only the decay moves what is inside them."""
    flags = *NANO, "--steps", 1, "--lr", 0.001
    call(train, *flags, "--out", "plain")
    with forked(OPTIMISER) as fork:
        fork.run("train", *flags)
        with pytest.raises(fork.UserError, match="trained with AdamW, not NAdam"):
            fork.run("train", "--out", "base", "--steps", 9)
    ours, plain = load_file(f"out/run/{STATE}"), load_file(f"plain/{STATE}")
    matrix, gain = "raw.blocks.0.attn.qkv.weight", "raw.blocks.0.norm1.weight"
    assert difference(ours[matrix], plain[matrix]) == pytest.approx(0.001 * 0.1, rel=0.01)
    assert torch.equal(ours[gain], plain[gain]) and "adam.labels.mu_product" in ours


@pytest.mark.parametrize("diff", [DROPOUT, ROUTING], ids=["dropout", "routing"])
def test_what_is_for_training_acts_in_the_step_alone(base, diff):
    """With a rate of almost nothing, a fine-tune keeps its source's weights."""
    flags = "--init-from", "base", "--batch", 4, "--no-bf16", "--steps", 1, "--lr", 1e-9
    plain = call(train, *flags, "--decoder", TINY_DECODER, "--out", "plain")
    before = latents(unforked, *base)
    with forked(diff) as fork:
        result = fork.run("train", *flags, "--decoder", TINY_DECODER)
        assert torch.equal(latents(fork.run, *base), before)
    for key in ("validation_loss", "sample_nearness"):  # the second is of the previews' sampler
        assert result[key] == pytest.approx(plain[key], rel=1e-5)
    assert result["loss"] != pytest.approx(plain["loss"], rel=1e-3)


def test_routing_takes_half_of_the_patches_past_the_middle_blocks():
    weights = random_model().state_dict()
    with forked(ROUTING) as fork:
        model = fork.module("model").RiT(random_model().shape)
    model.load_state_dict(weights)
    lengths = []
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    y = torch.tensor([0])
    first, _, third, _ = model.layers(*model.embed(torch.randn(1, 17, 12), torch.tensor([0.5]), y), y)
    assert lengths == [17, 11, 11, 19] and (first == third).all(dim=2).sum() == 8


@pytest.mark.slow
def test_dropout_resumes_bit_identical_and_differs_between_processes(cache):
    flags = *NANO, "--steps", 4, "--save-every", 2
    with forked(DROPOUT) as fork, pytest.MonkeyPatch.context() as patch:
        fork.run("train", *flags, "--out", "whole")
        with patch.context() as killing, pytest.raises(KeyboardInterrupt):
            killing.setattr(fork.module("train").Monitor, "preview", lambda _, step: step == 3 and die())
            fork.run("train", *flags)
        fork.run("train", *flags)
    assert Path("out/run", STATE).read_bytes() == Path("whole", STATE).read_bytes()
    line = "        gate, value = self.up(h).chunk(2, dim=-1)\n"
    note = "        if self.training: print(F.dropout(torch.ones(64)).tolist(), file=open('masks', 'a'))\n"
    root = make_fork(DROPOUT, model=(line, line + note))
    launch(root / "train.py", *NANO, "--steps", 2, "--out", "two", processes=2)
    masks = Path("masks").read_text().splitlines()
    assert len(set(masks)) == len(masks) == 2 * 2 * 4  # processes, steps and blocks


def die():
    raise KeyboardInterrupt


def test_a_new_module_starts_fresh_on_old_weights_and_guides_the_samples(base, capsys):
    tune = "--init-from", "base", "--batch", 4, "--steps", 1, "--lr", 1e-9
    one_step = "--steps", 1, "--guidance", 1  # which lands on the network's output
    before = latents(unforked, *base, *one_step)
    with forked(HEAD) as fork:
        for cause, script, flags in (
            ("base lacks early_head.0.weight.*--init-from", "sample", base),
            ("would never train the new early_head.1.weight", "train", (*tune, "--tune", "light")),
        ):
            with pytest.raises(fork.UserError, match=cause):
                fork.run(script, *flags)
        fork.run("train", *tune)
        assert "3 weight(s) start fresh: early_head.0.weight, early_head.1.weight" in capsys.readouterr().err
        assert difference(latents(fork.run, "--ckpt", "out/run", *one_step), 1.5 * before) < 1e-4
        with pytest.raises(fork.UserError, match="GeoRK2 needs a `forward`"):
            latents(fork.run, "--ckpt", "out/run", "--solver", "geork2")
        fork.run(
            "train", "--init-from", TINY, "--stats", TINY_STATS, "--batch", 4, "--steps", 1, "--out", "b"
        )
    tuned, source = load_file(f"out/run/{STATE}"), load_file(f"base/{STATE}")
    assert all(torch.allclose(tuned[key], source[key], atol=1e-6) for key in source if key.startswith("ema."))
    assert tuned["adam.early_head.1.weight.exp_avg"].any()


@pytest.mark.slow
def test_a_vector_conditions_training_and_sampling():
    """There is one class, of three clouds. Only its [CLS] tells the network which cloud an image is in."""
    centres = clustered_cache(Path("clouds"), each=20)
    features = torch.from_numpy(np.fromfile("clouds/features-000.bin", np.float16)).view(60, 2, 17, 24)
    write_cache(Path("cache"), features, torch.zeros(len(features)).long(), ["one"])
    flags = "--model", "nano", "--batch", 8, "--no-bf16", "--steps", 120, "--lr", 0.003, "--shift", 4.9
    with forked(VECTOR) as fork:
        fork.run("train", *flags)
        loaded = fork.module("support.checkpoint").load("out/run")
        drawn = loaded.stats.restore(latents(fork.run, "--num", 20, "--interval", 0, 1))
        given = loaded.examples(range(20), [0] * 20, seed=0).rows // 20
    assert len(set(given)) == 3
    assert (torch.cdist(drawn[:, 1:].mean(1), centres[:, 0]).argmin(1).numpy() == given).mean() > 0.9


def test_an_edit_of_forward_acts_under_geork2(base):
    before = latents(unforked, *base, "--solver", "geork2")
    with forked(model=("return self.head(h, condition)", "return self.head(h, condition) / 2")) as fork:
        ours = latents(fork.run, *base, "--solver", "geork2", "--steps", 12)
        rival = latents(fork.run, *base, "--solver", "midpoint", "--steps", 12, "--schedule", "logsnr_offset")
    assert difference(ours, rival) < 0.05 and difference(ours, before) > 0.3


def test_a_buffer_that_a_fork_adds_loads_and_reaches_the_averages(cache):
    line = "        self.patch_in = linear(C, D)\n"
    added = """        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("one", torch.ones(()), persistent=False)
        self.patch_in.register_forward_hook(lambda layer, _, output: output * self.one)
"""
    with forked(model=(line, line + added)) as fork:
        train = fork.module("train")
        update = train.update
        train.update = lambda state, *rest: update(state, *rest) if state.model.seen.add_(1) else None
        fork.run("train", *NANO, "--steps", 2)
        assert fork.module("support.checkpoint").load("out/run").model.seen == 2
        assert latents(fork.run).isfinite().all()


def test_ordinary_pytorch_in_the_constructor_survives_loading(base):
    before = latents(unforked, *base)
    line = "        self.patch_in = linear(C, D)\n"
    added = """        self.mix = torch.eye(D) * torch.linspace(0, 1, 2)[-1].item()
        self.patch_in.register_forward_hook(lambda layer, _, output: output @ self.mix)
"""
    with forked(model=(line, line + added)) as fork:
        assert torch.equal(latents(fork.run, *base), before)


def test_tied_and_frozen_weights_stay_so(base):
    line = "        self.norm = nn.RMSNorm(D, NORM_EPS)\n"
    added = """        self.blocks[1].mlp.up.weight = self.blocks[0].mlp.up.weight
        self.context.requires_grad_(False)
"""
    with forked(model=(line, line + added)) as fork:
        fork.run("train", *NANO, "--steps", 2, "--init-from", "base")
        raw = fork.module("support.checkpoint").load("out/run", "raw").model
    saved, source = (load_file(Path(run, STATE)) for run in ("out/run", "base"))
    assert torch.equal(saved["raw.blocks.0.mlp.up.weight"], saved["raw.blocks.1.mlp.up.weight"])
    assert torch.equal(raw.context, source["ema.context"])


def test_a_table_with_a_row_for_each_image_can_be_fine_tuned(cache):
    edits = {"model": ("shape.classes + 1, D", "1000, D"), "flow": ("return labels", "return labels + 500")}
    with forked(**edits) as fork:
        fork.run("train", *NANO, "--steps", 1, "--out", "first")
        fork.run("train", *NANO, "--steps", 1, "--init-from", "first", "--lr", 1e-9)
    ours, source = (load_file(Path(run, STATE))["ema.labels"] for run in ("out/run", "first"))
    assert torch.allclose(ours, source, atol=1e-6)


def test_a_solver_that_draws_noise_follows_the_seed(base):
    line = "        x = SOLVERS[settings.solver](velocity, z, times)\n"
    with forked(sample=(line, "        x = torch.randn_like(z)\n")) as fork:
        first, again, other = (latents(fork.run, *base, "--batch", 1, "--seed", seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert difference(first, other) > 1 and difference(first[0], first[1]) > 1


def test_a_typo_in_the_model_gives_its_own_traceback(base):
    with forked(model=("self.patch_in = linear(C, D)", "self.patch_in = linaer(C, D)")) as fork:
        for flags in (base, ("--ckpt", TINY, "--stats", TINY_STATS)):
            with pytest.raises(NameError, match="linaer"):
                fork.run("sample", *flags)


def test_a_shape_error_in_a_compiled_block_gives_its_own_traceback(cache, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, NANO), "--steps", "1", "--compile"])
    with forked(model=("F.silu(gate) * value)", "F.silu(gate) * (h if self.training else value))")) as fork:
        script = fork.module("train")
        with pytest.raises(RuntimeError, match="broadcast|must match") as error:
            script.cli.run(script.main, script.Config)
    assert "model.py" in str(error.value) + str(error.getrepr())


def test_a_preview_that_fails_by_a_bug_shows_its_traceback(cache, capsys):
    with forked(sample=("        v_next = velocity(", "        v_next = velocty(")) as fork:
        assert fork.run("train", *NANO, "--steps", 1, "--decoder", TINY_DECODER)["step"] == 1
    assert re.search(r'Traceback.*sample.py", line.*velocty', capsys.readouterr().err, re.DOTALL)
