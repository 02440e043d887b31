"""One job at a time in a folder. The operating system holds the lock, so a killed job leaves none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from support import devices
from support.errors import UserError, require
from support.parallel import on_first

Config = TypeVar("Config")
Main = Callable[[Config], dict[str, Any]]


class Busy(UserError):
    pass


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For one process. If nothing is written meanwhile, the folder is left as it was, or absent."""
    require(not folder.is_file(), f"{folder} is a file, not a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise Busy(f"another job is writing to {folder}. Wait for it, or choose another folder") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / ".lock").unlink()  # while it is held, so it cannot be the next job's
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def exclusive(flag: str) -> Callable[[Main[Config]], Main[Config]]:
    """Make a script's `main` hold the folder that this flag names, on behalf of all its processes."""

    def decorate(main: Main[Config]) -> Main[Config]:
        @wraps(main)
        def holding(config: Config) -> dict[str, Any]:
            devices.setup()  # which joins the other processes
            with ExitStack() as stack:
                if folder := getattr(config, flag):
                    on_first(lambda: stack.enter_context(locked(folder)))
                return main(config)

        return holding

    return decorate
