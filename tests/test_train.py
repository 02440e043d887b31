import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import (
    TINY,
    TINY_STATS,
    call,
    clustered_cache,
    contents,
    interrupt,
    launch,
    random_model,
    write_cache,
)
from safetensors.torch import load_file

import flow
import sample
import train
from support import checkpoint, monitor
from support.batches import Batches, epoch_order, noise_like, split
from support.cache import Cache
from support.checkpoint import STATE, Checkpoint, Spec
from support.errors import UserError
from support.files import read_tensors
from support.monitor import FixedLoss, Meter
from support.run import Plan, State

CPU = torch.device("cpu")
NANO = "--model", "nano", "--batch", 8


def saved_step(run):
    return read_tensors(Path(run) / STATE, "none")[1]["step"] if (Path(run) / STATE).exists() else 0


def whole(cache, batch=8, micro_batch=8):
    return Batches(cache, np.arange(len(cache)), batch, micro_batch, 0, train.LABEL_DROPOUT)


def state_of(model, cache, lr):
    start = Checkpoint(model, Spec(model.shape, cache.classes, "", 64, 1.0), cache.stats, None)
    return State(start, train.make_optimizers(model, "adamw", lr), train.EMA_DECAYS)


def assert_same_training(run, other):
    """Adam's first moment is linear in the gradients, so it shows a wrong scale that weights would hide."""
    for prefix, tolerance in (("adam.", 1e-6), ("raw.", 2e-4)):
        a, b = (read_tensors(Path(folder) / STATE, prefix)[0] for folder in (run, other))
        torch.testing.assert_close(a, b, atol=tolerance, rtol=1e-3)


def agreement(run, centres, *flags):
    out = call(sample, "--ckpt", run, "--latents", "--steps", 6, "--num", 30, *flags)["out"]
    raw = checkpoint.load(run).stats.restore(torch.from_numpy(np.load(out / "latents.npy")))
    distances = torch.cdist(raw[:, 1:].mean(1), centres[:, 0])
    return (distances.argmin(1) == torch.arange(30) % len(centres)).float().mean()


def test_defaults_are_the_papers_recipe():
    config = train.Config()
    assert (config.model, config.batch, config.cls_weight, config.decay) == ("xl", 1536, 0.2, False)
    assert train.default_lr(1536, 1152) == pytest.approx(3e-4)
    assert [train.lr_factor(step, Plan(1000, 1, 100, False)) for step in (50, 100, 1000)] == [0.5, 1, 1]


def test_imagenet_gets_the_papers_length_and_warm_up():
    plan = train.make_plan(train.Config(), 1_281_167, 1152)
    assert (plan.steps, plan.warmup, plan.lr) == (667_275, 4171, pytest.approx(3e-4))


def test_epochs_count_the_training_images(cache):
    assert call(train, *NANO, "--epochs", 2)["step"] == 14  # 54 images twice, in eights
    assert call(train, "--epochs", 3)["step"] == 21


def test_the_unshifted_schedule_is_logit_normal():
    u = torch.linspace(0.01, 0.99, 20)
    expected = scipy.stats.norm(-0.8, 0.8).ppf(u)
    np.testing.assert_allclose(flow.training_times(u, 4.9, "logit_normal").logit(), expected, atol=1e-5)


def test_each_epoch_sees_every_image_once_with_flips_and_dropped_labels(tmp_path):
    features = (torch.arange(50.0)[:, None] + torch.tensor([0, 0.5]))[..., None, None].expand(-1, -1, 17, 24)
    cache = Cache(write_cache(tmp_path / "cache", features, torch.arange(50) % 2, ["even", "odd"]))
    batches = [batch for step in range(100) for batch in whole(cache, 20, 7).draw(step)]
    seen, y = (
        torch.cat([b.features[:, 0, 0] for b in batches]),
        torch.cat([b.labels.masked_fill(b.dropped, 2) for b in batches]),
    )
    epochs = seen.long().view(40, 50)
    assert (epochs.sort().values == torch.arange(50)).all() and not torch.equal(epochs[0], epochs[1])
    assert (seen.frac() > 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert (y == 2).float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(y[y < 2], seen.long()[y < 2] % 2)


def test_an_update_is_clipped_adam_and_both_averages(cache):
    cache, model, twin = Cache(cache), random_model(channels=24), random_model(channels=24)
    ours, meter = state_of(model, cache, 0.02), Meter()
    adam = torch.optim.Adam(twin.parameters(), 0.01, (0.9, 0.95))
    ours.step, averages = (
        10**6,
        {0.9999: twin.labels.detach().double(), 0.9996: twin.labels.detach().double()},
    )
    for step in range(3):
        [batch] = whole(cache).draw(step)
        train.update(ours, [batch], 0.5, train.Config(bf16=False), meter)
        assert meter.current.pop("grad_norm") > 1  # so clipping acts
        x, t = cache.stats.standardize(batch.features), flow.training_times(batch.u, 1.0)
        flow.flow_loss(
            twin, x, batch.labels.masked_fill(batch.dropped, 3), t, noise_like(x, batch.seeds), 0.2
        ).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
        adam.step()
        adam.zero_grad()
        averages = {
            decay: decay * mean + (1 - decay) * twin.labels.detach() for decay, mean in averages.items()
        }
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
    for name, mean in zip(("ema", "ema2"), averages.values(), strict=True):
        torch.testing.assert_close(ours.averages[name].labels, mean.float(), atol=2e-7, rtol=0)


@pytest.mark.slow
def test_a_short_run_with_a_small_batch_learns_by_default(capsys):
    centres = clustered_cache(Path("cache"), each=50)
    call(train, *NANO, "--steps", 400, "--eval-every", 50)
    assert "learning rate 8.0e-04" in capsys.readouterr().err
    records = [json.loads(line) for line in Path("out/run/metrics.jsonl").read_text().splitlines()]
    assert records[-1]["validation_loss"] < 0.5 * records[0]["validation_loss"]
    assert agreement("out/run", centres) > 0.9


@pytest.mark.parametrize(
    "counts, expected",
    [([1000, 700], [20, 14]), ([40] * 5, [4] * 5), ([40, 1], [4, 0]), ([20, 19], []), ([1] * 60, [])],
)
def test_a_set_holds_out_what_it_can_spare(counts, expected):
    labels = torch.from_numpy(np.random.default_rng(0).permutation(np.arange(len(counts)).repeat(counts)))
    features = torch.randn(len(labels), 1, 17, 2, generator=torch.Generator().manual_seed(0))
    cache = Cache(write_cache(Path("cache"), features, labels, list(map(str, range(len(counts))))))
    chosen = split(cache, None)
    assert sorted([*chosen.training, *chosen.held_out]) == list(range(len(cache)))
    assert labels[chosen.held_out].bincount(minlength=len(expected)).tolist() == expected


def test_no_validation_loss_is_made_of_training_images(capsys):
    features = torch.randn(2, 1, 17, 24, generator=torch.Generator().manual_seed(0)).repeat(3, 1, 1, 1)
    write_cache(Path("few"), features, torch.zeros(6).long(), ["a"])
    write_cache(Path("copies"), features.repeat_interleave(10, dim=0), torch.zeros(60).long(), ["a"])
    for name in ("few", "copies"):
        assert "validation_loss" not in call(
            train, *NANO, "--steps", 1, "--cache", name, "--out", f"out/{name}"
        )
        assert "no validation loss" in capsys.readouterr().err


def test_a_stored_run_keeps_its_split_and_the_default_of_a_flag_it_lacks(cache, capsys):
    call(train, *NANO, "--steps", 1)
    assert "54 training images, 6 held out" in capsys.readouterr().err
    info = json.loads(Path("out/run/run.json").read_text())
    for key in ("least_held_out", "cache_folder", "optimizer", "save_minutes", "keep_every"):
        del info["training"][key]
    Path("out/run/run.json").write_text(json.dumps(info))
    Path("out/run/split.safetensors").unlink()
    for steps in (2, 3):
        assert "validation_loss" not in call(train, "--steps", steps)
        assert "60 training images, 0 held out" in capsys.readouterr().err


def test_omitted_flags_come_from_the_run_even_in_another_folder(monkeypatch, tmp_path):
    clustered_cache(Path("features"))
    flags = *NANO, "--cache", "features", "--optimizer", "muon", "--no-cls", "--seed", 3, "--micro-batch", 3
    call(train, *flags, "--steps", 3, "--out", "whole")
    call(train, *flags, "--steps", 1)
    call(train, "--steps", 2, "--shift", flow.shift_for(16, 24))  # which its default stood for
    with pytest.raises(UserError, match="cls False, not True"):
        call(train, "--steps", 3, "--cls")
    monkeypatch.chdir("out")
    call(train, "--steps", 3, "--out", "run")
    torch.testing.assert_close(load_file(f"run/{STATE}"), load_file(f"../whole/{STATE}"), atol=0, rtol=0)


def test_validation_has_fixed_noise(cache):
    call(train, *NANO, "--steps", 2, "--eval-every", 1, "--lr", 1e-9, "--no-bf16")
    first, second = map(json.loads, Path("out/run/metrics.jsonl").read_text().splitlines())
    assert first["validation_loss"] == pytest.approx(second["validation_loss"], rel=1e-5)
    assert first["loss"] != pytest.approx(second["loss"], rel=1e-3)


@pytest.mark.parametrize("prediction", ["x", "v"])
def test_the_validation_loss_is_the_papers(cache, prediction):
    """flow.flow_loss is checked against the official code."""
    state = state_of(random_model(channels=24), cache := Cache(cache), 0.01)
    state.spec.shift, state.spec.prediction = 4.9, prediction
    u = (torch.from_numpy(np.random.default_rng(0).permutation(8)) + 0.5) / 8
    x, y = cache.stats.standardize(cache.read(np.arange(8))), torch.from_numpy(cache.labels[:8])
    inputs = x, y, flow.training_times(u, 4.9), noise_like(x, range(8))
    expected = flow.flow_loss(state.model, *inputs, 0.2, prediction).item()
    ours = FixedLoss(state, whole(cache, micro_batch=3), 0.7, bf16=False)(state.model, np.arange(8), 8)
    assert ours == pytest.approx(expected, rel=1e-5)


def test_neither_an_edit_of_the_loss_nor_its_flags_change_the_validation_loss(cache, monkeypatch):
    flags = *NANO, "--steps", 1, "--lr", 1e-9, "--no-bf16", "--out"
    before = call(train, *flags, "before")
    paper = flow.flow_loss
    monkeypatch.setattr(flow, "flow_loss", lambda *inputs: 0.5 * paper(*inputs))
    after = call(train, *flags, "after", "--cls-weight", 0, "--schedule", "logit_normal")
    assert after["loss"] != pytest.approx(before["loss"], rel=0.1)
    assert after["validation_loss"] == pytest.approx(before["validation_loss"], rel=1e-4)


def test_a_run_has_a_plot_and_previews_and_samples_anywhere(pipeline):
    assert {"loss.png", "copies.png", "previews/0000010.png", "decoder.safetensors"} <= set(
        contents(pipeline / "run")
    )
    shutil.copytree(pipeline / "run", "out/moved")
    assert call(sample, "--steps", 2)["ckpt"] == "out/moved"


@pytest.mark.slow
def test_accumulation_checkpointing_and_processes_give_the_same_update(cache, monkeypatch):
    flags = *NANO, "--steps", 4, "--lr", 1e-4, "--no-bf16", "--out"
    call(train, *flags, "whole")
    call(train, *flags, "accumulated", "--micro-batch", 3, "--checkpoint-activations")
    assert_same_training("whole", "accumulated")
    launch("train.py", *flags, "parallel", "--micro-batch", 3, processes=2)
    assert_same_training("whole", "parallel")
    for run in ("whole", "parallel"):  # and then on one process
        assert call(train, *NANO, "--steps", 6, "--no-bf16", "--out", run)["step"] == 6
    assert_same_training("whole", "parallel")
    logged = [
        json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[0]) for run in ("whole", "parallel")
    ]
    assert logged[0] == pytest.approx(
        logged[1], rel=1e-4
    )  # clipping hides the gradient's scale; its norm does not


@pytest.mark.slow
def test_kills_and_ctrl_c_end_bit_identical(cache):
    flags = *NANO, "--steps", 20, "--save-every", 2, "--out"
    call(train, *flags, "whole")
    moments = {  # and the step that each leaves
        ("os.rename", STATE, 3): 4,  # in the middle of a save, with the step already logged
        ("open", "metrics.jsonl", 6): 8,  # between two saves
    }
    for moment, step in moments.items():
        assert interrupt("train.py", *flags, "killed", at=moment) == -signal.SIGKILL
        assert saved_step("killed") == step
    assert interrupt("train.py", *flags, "killed", at=("os.rename", STATE, 1), number=signal.SIGINT) == 130
    assert saved_step("killed") == 11
    call(train, *flags, "killed")
    ours, theirs = contents(Path("killed")), contents(Path("whole"))
    assert ours.keys() == theirs.keys() and ours[STATE] == theirs[STATE]
    lines = zip(ours["metrics.jsonl"].splitlines(), theirs["metrics.jsonl"].splitlines(), strict=True)
    assert [json.loads(a)["step"] for a, b in lines if a != b] == [12]  # whose mean lacks step 11


@pytest.mark.parametrize("precision", ["--bf16", "--no-bf16"])
def test_a_muon_run_resumes_bit_identical(cache, bf16_cpu, monkeypatch, precision):
    monkeypatch.setattr(monitor, "VALIDATION_DRAWS", 2)
    flags = "--model", "nano", "--batch", 2, "--optimizer", "muon", precision, "--steps"
    call(train, *flags, 3, "--out", "whole")
    call(train, *flags, 2)
    call(train, *flags, 3)
    state = load_file(f"out/run/{STATE}")
    torch.testing.assert_close(state, load_file(f"whole/{STATE}"), atol=0, rtol=0)
    assert state["adam.blocks.0.attn.qkv.weight.momentum"].any() and state["adam.labels.exp_avg"].any()


class Shrinking(torch.optim.SGD):
    """Keeps a Python number, as many optimisers from papers do."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["scale"] = 0.9 * self.state[p].get("scale", 1)
            p.sub_(p.grad, alpha=self.state[p]["scale"] * self.param_groups[0]["lr"])


OPTIMIZERS = {
    name: lambda model, name=name: getattr(torch.optim, name)(model.parameters(), 1e-3)
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
} | {
    "own": lambda model: Shrinking(model.parameters(), 1e-3),
    "list": lambda model: [
        torch.optim.SGD([p for p in model.parameters() if p.ndim != 2], 1e-3, momentum=0.9),
        torch.optim.RMSprop([{"params": [p]} for p in model.parameters() if p.ndim == 2], 1e-4),
    ],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_resumes_bit_identical_and_no_other_takes_its_state(cache, monkeypatch, name):
    flags = "--model", "nano", "--batch", 2, "--held-out", 0, "--steps"
    with monkeypatch.context() as patch:
        patch.setattr(train, "make_optimizers", lambda model, *_: OPTIMIZERS[name](model))
        call(train, *flags, 3, "--out", "whole")
        call(train, *flags, 2)
        call(train, *flags, 3)
    assert Path("out/run", STATE).read_bytes() == Path("whole", STATE).read_bytes()
    with pytest.raises(UserError, match="was trained with .*, not AdamW"):
        call(train, *flags, 4)


def test_the_bfloat16_gradient_stays_close_to_float32(cache, bf16_cpu):
    cache, gradients = Cache(cache), []
    for bf16 in (False, True):
        state = state_of(random_model(channels=24), cache, 0.01)
        train.update(state, whole(cache).draw(0), 1, train.Config(bf16=bf16), Meter())
        gradients.append(
            torch.cat([moments["exp_avg"].flatten() for moments in state.optimizers[0].state.values()])
        )
    exact, rough = gradients
    assert 0 < (rough - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("grid, fused", [(6, False), (16, True)])
def test_a_cpu_trains_with_fused_attention_only_on_many_tokens(bf16_cpu, grid, fused):
    features = torch.randn(4, 1, 1 + grid**2, 12)
    cache = Cache(write_cache(Path("cache"), features, torch.zeros(4).long(), ["one"], size=16 * grid))
    state = state_of(random_model(grid=grid), cache, 0.01)
    state.model.checkpoint_activations = True  # the backward pass must repeat the same kind
    with torch.profiler.profile() as profile:
        train.update(state, whole(cache, batch=2).draw(0), 1, train.Config(), Meter())
    assert any("flash_attention_for_cpu_backward" in event.name for event in profile.events()) == fused


@pytest.mark.slow
def test_a_failed_save_leaves_the_previous_checkpoint(cache):
    call(train, *NANO, "--steps", 2)
    before = contents(Path("out/run"))

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[STATE]) // 2,) * 2)

    done = launch("train.py", *NANO, "--steps", 4, check=False, preexec_fn=little_room)
    assert done.returncode == 1 and "could not write" in done.stderr and "Traceback" not in done.stderr
    after = contents(Path("out/run"))
    assert after.keys() == before.keys() and after[STATE] == before[STATE]
    assert call(train, *NANO, "--steps", 4)["step"] == 4


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--batch", 4], "batch 8, not 4"),
        (["--model", "xl"], "model nano, not xl"),
        (["--optimizer", "muon"], "optimizer adamw, not muon"),
        (["--seed", 1], "seed 0, not 1"),
        (["--cache", "other"], "cache of other images"),
        (["--cache", "base"], "not dinov2-b"),
    ],
)
def test_a_changed_resume_is_refused_and_changes_nothing(cache, flags, cause):
    clustered_cache(Path("other"), seed=1)
    write_cache(Path("base"), torch.ones(2, 1, 17, 24), torch.zeros(2).long(), ["a"], "dinov2-b")
    call(train, *NANO, "--steps", 1)
    before = contents(Path("out"))
    with pytest.raises(UserError, match=cause):
        call(train, *NANO, "--steps", 2, *flags)
    assert contents(Path("out")) == before


@pytest.mark.parametrize("flags", [["--steps", 1], ["--lr", 0.01]])
def test_a_finished_run_refuses_a_recipe_that_it_would_only_record(cache, flags):
    call(train, *NANO, "--steps", 2)
    before = contents(Path("out"))
    with pytest.raises(UserError, match="already at step 2"):
        call(train, *NANO, *flags)
    assert contents(Path("out")) == before


@pytest.mark.slow
def test_a_nan_on_one_process_stops_all_and_spares_the_checkpoint(cache):
    call(train, *NANO, "--steps", 1)
    before = Path("out/run", STATE).read_bytes()
    stored = Cache(cache)
    rows = split(stored, None).training
    row = rows[epoch_order(len(rows), 0, 0)[15]]  # step 2's last sample, which process 2 reads
    np.memmap(cache / "features-000.bin", np.float16, "r+", shape=(60, 2, 17, 24))[row] = np.nan
    done = launch("train.py", *NANO, "--steps", 5, "--save-every", 1, processes=2, check=False)
    assert done.returncode != 0 and "non-finite by step 2" in done.stderr
    assert Path("out/run", STATE).read_bytes() == before


@pytest.mark.parametrize(
    "flags",
    [
        ["--prediction", "v"],
        ["--no-standardize"],
        ["--schedule", "logit_normal"],
        ["--cls-weight", 0.4],
        ["--no-cls"],
    ],
)
def test_each_ablation_changes_training_and_samples(flags):
    clustered_cache(Path("cache"), classes=["only"], each=3)  # also: one class, and fewer images than a batch
    plain, changed = (
        call(train, *NANO, "--steps", 2, "--out", out, *extra) for out, extra in (("a", []), ("b", flags))
    )
    assert changed["loss"] != pytest.approx(plain["loss"], rel=1e-3)
    assert np.isfinite(
        np.load(call(sample, "--ckpt", "b", "--latents", "--steps", 2)["out"] / "latents.npy")
    ).all()


def test_fine_tuning_keeps_the_null_row_and_the_statistics(cache):
    call(train, "--init-from", TINY, "--stats", TINY_STATS, "--batch", 8, "--steps", 1, "--lr", 1e-9)
    source, tuned = checkpoint.load(str(TINY), stats=TINY_STATS), checkpoint.load("out/run")
    assert tuned.spec.classes == ["ash", "birch", "cedar"] and tuned.model.labels.shape == (4, 40)
    torch.testing.assert_close(tuned.model.labels[-1], source.model.labels[-1])
    torch.testing.assert_close(tuned.model.blocks.state_dict(), source.model.blocks.state_dict())
    torch.testing.assert_close(vars(tuned.stats), vars(source.stats))
    assert saved_step("out/run") == 1 and load_file(f"out/run/{STATE}")["adam.labels.step"] == 1


@pytest.mark.slow
def test_fine_tuning_an_official_checkpoint_learns_three_new_classes():
    centres = clustered_cache(Path("cache"))
    flags = "--init-from", TINY, "--stats", TINY_STATS, "--batch", 16, "--shift", 4.9
    call(train, *flags, "--steps", 1, "--out", "before")
    call(train, *flags, "--steps", 600, "--out", "after")
    assert agreement("before", centres) < 0.7
    assert agreement("after", centres, "--classes", "ash", "birch", "cedar") > 0.95


def test_fine_tuning_on_another_encoders_cache_is_refused(pipeline):
    with pytest.raises(UserError, match="the cache has dinov2-s at 32"):
        call(train, "--cache", pipeline / "cache", "--init-from", TINY, "--stats", TINY_STATS)
    assert not Path("out").exists()


def test_a_logged_term_may_come_and_go():
    meter = Meter()
    for terms in ({"a": 1.0}, {"a": torch.tensor(3.0), "b": 5}, {"b": 7}):
        meter.add(0.25, **terms)
        meter.add(0.75, **terms)
        meter.end_step()
    assert meter.means() == pytest.approx({"a": 2, "b": 6})
