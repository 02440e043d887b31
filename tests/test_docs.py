"""The docs keep up with the code: their forks and examples run."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, call, commit_checkout, launch, make_photos, random_vit
from PIL import Image

import demo

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
FORKS = re.findall(r"### ([^\n]+)\n(?:(?!###).)*?```diff\n(.*?)```.*?```sh\n(.*?)```", TUTORIAL, re.DOTALL)
QUICKER = {"decode.py": ["--steps", 2, "--width", 32], "train.py": ["--steps", 2], "sample.py": ["--num", 4]}
QUICKER["experiments/compare.py"] = ["--steps", 2, "--seeds", 1, "--num", 4, "--features", "resnet18.a1_in1k"]


@pytest.fixture(scope="module")
def small_demo(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    make_photos(root / "photos", dict.fromkeys(["daisy", "roses", "sunflowers", "tulips"], 5))
    call(demo, "--images", root / "photos", "--out", root / "demo", "--steps", 2)
    return root


def test_every_fork_is_found():
    assert len(FORKS) == TUTORIAL.count("```diff") > 0


@pytest.mark.slow
@pytest.mark.parametrize("diff, commands", [pytest.param(*rest, id=title) for title, *rest in FORKS])
def test_a_fork_applies_and_its_commands_run(diff, commands, small_demo):
    commit_checkout(Path())
    for name in ("out/demo", "out/flowers"):
        shutil.copytree(small_demo / "demo", name)
    Path("assets").mkdir()
    np.savez("assets/fashion-test.npz", np.load(ROOT / "assets/fashion-test.npz")["images"][:12])
    subprocess.run(["git", "apply"], input=diff, text=True, check=True, timeout=60)
    for line in commands.splitlines():
        _, script, *flags = shlex.split(line)
        if script == "encode.py":  # random weights of the new row's model, to spare a download
            flags += ["--weights", random_vit(re.search(r'\+ .*: "(.*)",', diff)[1])[1]]
        result = launch(Path(script).absolute(), *flags, *QUICKER.get(script, []))
    assert any(Path(result["out"]).rglob("*.png"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")])
def test_the_python_examples_run(page, small_demo):
    for name in ("out/demo", "out/flowers"):
        shutil.copytree(small_demo / "demo", name)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert isinstance(names["pictures"][0], Image.Image)


def test_links_resolve_and_the_file_map_is_whole():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    mapped = re.findall(r"^\| `(\w+\.py)`", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted([*mapped, "__main__.py"]) == sorted(path.name for path in ROOT.glob("*.py"))
