"""Which code trained a run."""

import hashlib
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.cli import say

ROOT = Path(__file__).resolve().parents[1]


def sources(root: Path) -> list[Path]:
    return sorted([*root.glob("[!.]*.py"), *root.glob("support/**/[!.]*.py")])  # editors' locks are hidden


def current() -> dict[str, Any]:
    """`source` tells any two edits apart. The others are None outside a git checkout."""
    files = sources(ROOT)
    source = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
    code: dict[str, Any] = {"source": source, "commit": None, "edited": None}
    with suppress(OSError, subprocess.CalledProcessError):
        edited = git("status", "--porcelain", "--", *map(str, files))
        code |= {"commit": git("rev-parse", "HEAD"), "edited": bool(edited)}
    return code


def git(*arguments: str) -> str:
    """Of this checkout, and never of a project in whose folder we are installed."""
    command = ["git", "--no-optional-locks", f"--git-dir={ROOT / '.git'}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


def describe(code: dict[str, Any]) -> str:
    commit = (
        f"commit {code['commit'][:7]}{' with edits' if code['edited'] else ''}, " if code["commit"] else ""
    )
    return f"{commit}source {code['source']}"


def history(earlier: list[dict[str, Any]], folder: Path, step: int, steps: int) -> list[dict[str, Any]]:
    """Each code that has trained the run, and from which step. A change is announced."""
    code = current()
    if earlier and earlier[-1]["source"] == code["source"]:
        return earlier
    if earlier:
        cause = f"{folder} was trained with other code ({describe(earlier[-1])}) than this ({describe(code)})"
        effect = (
            "It is finished, so this code trains nothing" if step == steps else "It goes on with this code"
        )
        say(f"warning: {cause}. {effect}. To start afresh, choose another --out")
    return earlier if step == steps else [*earlier, code | {"step": step}]
