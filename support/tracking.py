"""Sending a run's metrics and previews to Weights & Biases."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from support.cli import say
from support.errors import UserError, require


def require_extra(project: str | None) -> None:
    require(not project or find_spec("wandb"), "--wandb needs `pip install wandb`. --wandb None turns it off")


class Tracker:
    def __init__(self, project: str, folder: Path, flags: dict[str, Any], fresh: bool) -> None:
        """A run that resumes goes on under the same id."""
        import wandb

        self.working = True
        identity = folder / ".wandb-id"
        if fresh or not identity.exists():
            identity.write_text(secrets.token_hex(8))
        options: dict[str, Any] = {
            "id": identity.read_text(),
            "name": folder.resolve().name,
            "resume": "allow",
        }
        try:
            self.run = wandb.init(project=project, dir=folder, **options)
        except wandb.Error as error:
            raise UserError(f"wandb could not start: {error}") from error
        self.run.config.update(flags, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # its own count could not go back to a checkpoint

    @contextmanager
    def optional(self) -> Iterator[None]:
        """A lost connection must not cost the next checkpoint."""
        try:
            yield
        except Exception as error:
            if self.working:
                say(f"warning: wandb failed ({type(error).__name__}: {error}). Training goes on without it")
            self.working = False

    def log(self, record: dict[str, Any]) -> None:
        if self.working:
            with self.optional():
                self.run.log(record)

    def show(self, picture: Path, step: int) -> None:
        import wandb

        self.log({"step": step, "preview": wandb.Image(str(picture))})

    def finish(self) -> None:
        with self.optional():
            self.run.finish()
