"""The docs keep up with the code: their examples run."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, call, make_photos
from PIL import Image

import demo

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def small_demo(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    make_photos(root / "photos", dict.fromkeys(["daisy", "roses", "sunflowers", "tulips"], 5))
    call(demo, "--images", root / "photos", "--out", root / "demo", "--steps", 2, "--size", 64)
    return root


def run_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/sampling.md"])
def test_the_python_examples_run(page, small_demo):
    for name in ("out/demo", "out/flowers"):
        shutil.copytree(small_demo / "demo", name)
    names = run_examples(ROOT / page)
    assert isinstance(names["pictures"][0], Image.Image)


def test_the_tutorials_points_land_on_the_clusters_and_one_step_does_not():
    names = run_examples(TUTORIAL)
    distances = torch.cdist(names["path"][-1][..., 0], names["data"][..., 0]).amin(dim=1)
    assert (distances < 0.2).float().mean() > 0.9  # of noise, a twentieth would be
    assert names["one_step"].norm(dim=1).median() < 0.4 and Path("plane.png").exists()


def test_the_tutorial_quotes_the_source():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("*.py"))
    quoted = "".join(re.findall(r"```py\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL))
    assert quoted and [line for line in quoted.splitlines() if line.strip() not in source] == []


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
