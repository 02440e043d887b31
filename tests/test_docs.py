"""The docs keep up with the code: their examples run."""

import re
import shutil

import pytest
from helpers import ROOT, call, make_photos
from PIL import Image

import demo

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def small_demo(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    make_photos(root / "photos", dict.fromkeys(["daisy", "roses", "sunflowers", "tulips"], 5))
    call(demo, "--images", root / "photos", "--out", root / "demo", "--steps", 2)
    return root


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
