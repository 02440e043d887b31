"""What pip runs to build the package. namespace.py says why the sources are rewritten."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        namespace = root / "install/namespace.py"
        if version == "editable":
            files = {"__init__.py": f"{namespace.read_text(encoding='utf-8')}\ninstall({str(root)!r})\n"}
        else:
            qualify = runpy.run_path(str(namespace))["qualify"]
            paths = [*root.glob("*.py"), *root.glob("support/*.py")]
            sources = {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}
            files = {name: qualify(source, root) for name, source in sources.items()}
            files["__init__.py"] = files.pop("nanorit.py")
            build_data["force_include"][str(root / "assets")] = "nanorit/assets"
        self.scratch = tempfile.TemporaryDirectory()
        for name, text in files.items():
            path = Path(self.scratch.name, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        build_data["force_include"][self.scratch.name] = "nanorit"

    def finalize(self, *_: Any, **__: Any) -> None:
        self.scratch.cleanup()
