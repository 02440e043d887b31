"""What a run says about itself: its code, and its copy at Weights & Biases."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import TINY_DECODER, call, contents, copy_checkout, git, launch

import train
from support import run
from support.errors import UserError

NANO = "--model", "nano", "--batch", 4, "--steps"


def recorded():
    return json.loads(Path("out/run/run.json").read_text())["training"]["code"]


def test_a_run_records_its_code_and_says_when_that_changes(cache, monkeypatch, capsys):
    copy_checkout(Path())
    git("init")
    git("add", "*.py")
    git("commit", "-m", "first")
    Path(".#train.py").symlink_to("an editor's lock")
    monkeypatch.setattr(run, "ROOT", Path.cwd())
    for steps in (1, 2):
        call(train, *NANO, steps)
    assert "other code" not in capsys.readouterr().err
    Path("flow.py").write_text("# an idea")
    call(train, *NANO, 3)
    assert "other code" in capsys.readouterr().err
    head = git("rev-parse", "HEAD")
    assert [(code["commit"], code["edited"]) for code in recorded()] == [(head, False)]
    assert run.current_code()["edited"] and run.current_code()["source"] != recorded()[0]["source"]


def test_an_installed_copy_does_not_take_the_commit_of_the_project_around_it(monkeypatch):
    git("init")
    git("commit", "--allow-empty", "-m", "theirs")
    copy_checkout(Path("venv/nanorit"))
    monkeypatch.setattr(run, "ROOT", Path("venv/nanorit").absolute())
    assert run.current_code()["commit"] is None


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_previews_of_a_run_and_of_its_resume(cache):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    first = launch("train.py", *NANO, 1, "--wandb", "flowers", "--decoder", TINY_DECODER, env=offline)
    second = launch("train.py", "--steps", 2, env=offline)
    logs = sorted(Path("out/run/wandb").glob("offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    for log, result in zip(logs, (first, second), strict=True):
        assert repr(result["validation_loss"]).encode() in log.read_bytes() and b"flowers" in log.read_bytes()
        preview = Path(f"out/run/previews/{result['step']:07}.png").read_bytes()
        assert preview in contents(log.parent / "files/media").values()


def test_losing_wandb_costs_no_checkpoint(cache, monkeypatch, capsys):
    run = Mock(**{"log.side_effect": ConnectionError, "finish.side_effect": ConnectionError})
    monkeypatch.setattr("wandb.init", lambda **_: run)
    assert call(train, *NANO, 2, "--eval-every", 1, "--wandb", "flowers")["step"] == 2
    assert Path("out/run/checkpoint.safetensors").exists()
    assert capsys.readouterr().err.count("no wandb at step 1 (ConnectionError") == 1
    monkeypatch.setattr("wandb.init", Mock(side_effect=ConnectionError))
    assert call(train, "--steps", 3)["step"] == 3


def test_wandb_needs_its_extra(cache, monkeypatch):
    monkeypatch.setattr("train.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        call(train, *NANO, 1, "--wandb", "flowers")
    assert not Path("out").exists()
