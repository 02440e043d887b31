"""Who may import whom, and the package that pip makes of the flat checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import hatchling.build
import pytest
from helpers import ROOT, copy_checkout, launch

import support

USER = """
import sys
import model, nanorit
from nanorit import sample, train

assert model.MINE and train.RiT.__module__ == "nanorit.model"
assert not {"flow", "support", "sample", "geork2"} & set(sys.modules)
assert nanorit.demo.IMAGES.is_file()
assert nanorit.load(sys.argv[1]).sample(num=1, steps=2, solver="geork2")[0].size == (32, 32)
for line in (["demo", "--help"], ["sample", "--help"], ["train", "--help"], ["train", "--cache", "train.py"]):
    sys.argv = ["nanorit", *line]
    try:
        nanorit.main()
    except SystemExit as stop:
        print(stop.code)
"""


def imports(path):
    """Of our own top-level modules."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found.add(node.module.partition(".")[0])
    return found & {"support", *(path.stem for path in ROOT.glob("*.py"))}


def test_support_imports_no_script_and_the_model_nothing():
    assert set().union(*map(imports, ROOT.glob("support/*.py"))) == {"support", "model", "flow"}
    assert imports(ROOT / "model.py") == imports(ROOT / "flow.py") == set()


def support_imports(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("support"):
            module = node.module.removeprefix("support").removeprefix(".")
            found |= {module} if module else {alias.name for alias in node.names}
    return found


def test_training_needs_few_support_modules_and_no_image_reader():
    assert len(support_imports(ROOT / "train.py")) <= 12
    reached = set()
    waiting = support_imports(ROOT / "train.py") | support_imports(ROOT / "sample.py")
    while waiting:
        reached |= waiting
        waiting = set().union(*(support_imports(ROOT / f"support/{name}.py") for name in waiting)) - reached
    assert "copies" in reached and not reached & {"images", "pixels", "sources", "hf_datasets"}


def test_supports_index_names_every_file():
    listed = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\w+  +(.*)", support.__doc__)))
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("support/[!_]*.py"))


@pytest.mark.slow
def test_geork2_can_be_deleted():
    copy_checkout(Path("fork"))
    Path("fork/geork2.py").unlink()
    flags = "sample", "--ckpt", ROOT / "tests/stored/run", "--steps", 1, "--num", 1
    assert launch(Path("fork/nanorit.py").absolute(), *flags)["passes"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("build", [hatchling.build.build_wheel, hatchling.build.build_editable])
def test_installed_it_works_beside_a_users_model_and_names_its_own_commands(build, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        wheel = build(str(tmp_path))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    assert sorted(path.name.partition("-")[0] for path in Path("site").iterdir()) == ["nanorit", "nanorit"]
    Path("model.py").write_text("MINE = True")
    shutil.copy("model.py", "flow.py")
    options = {
        "env": os.environ | {"PYTHONPATH": "site"},
        "capture_output": True,
        "text": True,
        "timeout": 120,
    }
    done = subprocess.run([sys.executable, "-c", USER, ROOT / "tests/stored/run"], **options)
    assert done.returncode == 0, done.stderr
    for words in (
        "usage: nanorit demo",
        "nanorit demo --images",
        "-m -- nanorit train",
        "`nanorit encode --images",
    ):
        assert words in done.stdout
    assert "no cache at train.py" in done.stdout and done.stdout.count(".py") == 1  # the user's text stays
    module = subprocess.run([sys.executable, "-m", "nanorit"], **options)
    assert module.returncode == 2 and "usage: nanorit {demo," in module.stderr
