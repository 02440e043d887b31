"""Turning the flat checkout into the package `nanorit`, which leaves names such as `model` to the user.

A wheel gets rewritten copies of the sources. An editable install gets this file as its `nanorit`, and
rewrites each source as it is imported. Either way, every line keeps its number.

Write `import flow` or `from support import cli`: the form `import support.cli` is not rewritten.
"""

import re
import sys
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

SCRIPT = r"(demo|encode|decode|train|sample|fid|geometry)\.py\b"


def qualify(source: str, root: Path) -> str:
    """Import our modules from the package, and name commands as an installed user types them."""
    ours = "|".join(["support", *(path.stem for path in root.glob("*.py") if path.stem != "nanorit")])
    source = re.sub(rf"(?m)^( *)import ({ours})(?![\w.])", r"\1from nanorit import \2", source)
    source = re.sub(rf"(?m)^( *)from ({ours})\b", r"\1from nanorit.\2", source)
    source = re.sub(rf"(torchrun \S+) (?:-- )?{SCRIPT}", r"\1 -m -- nanorit \2", source)
    return re.sub(rf"(?:python )?(?<![\w/.-]){SCRIPT}", r"nanorit \1", source)


class Checkout(SourceLoader):
    """Writes no bytecode, which would be mistaken for that of the checkout's own scripts."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get_filename(self, name: str) -> str:
        path = self.root.joinpath(*name.split(".")[1:] or ["nanorit"])
        return str(path / "__init__.py" if name == "nanorit.support" else path.with_suffix(".py"))

    def get_data(self, path: str) -> bytes:
        return qualify(Path(path).read_text(encoding="utf-8"), self.root).encode()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name.partition(".")[0] != "nanorit" or not Path(self.get_filename(name)).exists():
            return None
        folders = list[str]() if name in ("nanorit", "nanorit.support") else None  # a list makes it a package
        file = self.get_filename(name)
        return spec_from_file_location(name, file, loader=self, submodule_search_locations=folders)  # type: ignore[arg-type]


def install(root: str) -> None:
    """Replace the module `nanorit`, which is being imported, by the checkout at `root`."""
    checkout = Checkout(Path(root))
    spec = checkout.find_spec("nanorit")
    if spec is None:
        raise ImportError(f"nanoRiT's checkout is no longer at {root}. Install it again")
    sys.meta_path.insert(0, checkout)
    sys.modules["nanorit"] = module_from_spec(spec)
    checkout.exec_module(sys.modules["nanorit"])
