"""Bad input: one exception, shown as a short message, and the checks that raise it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """Something the user can put right. A script shows it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_least(minimum: float, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        valid = value is None or minimum <= value < math.inf
        require(valid, f"{flag(name)} must be a finite number of at least {minimum}, not {value}")


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged or foreign file into a message that names the file."""
    require(path.exists(), f"{path} does not exist (expected {kind})")
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"cannot read {path} as {kind} ({type(error).__name__}: {cause})") from error


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has an exception type for this."""
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)
