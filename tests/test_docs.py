"""The docs keep up with the code."""

import re
import shutil
import subprocess
from pathlib import Path

from helpers import ROOT


def test_the_tutorials_diffs_apply():
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.DOTALL)
    for diff in diffs:
        subprocess.run(["git", "apply"], input=diff, text=True, check=True)
    assert len(diffs) == 3 and "ralston" in Path("sample.py").read_text(encoding="utf-8")


def test_links_resolve_and_the_file_map_is_whole():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    mapped = re.findall(r"^\| `(\w+\.py)`", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(mapped) == sorted(path.name for path in ROOT.glob("*.py"))
