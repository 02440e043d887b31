"""The terminal: flags in, progress and errors on stderr, one line of JSON on stdout, and Ctrl-C."""

import gc
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import tyro
from tqdm import tqdm

from support import devices
from support.devices import RANK
from support.errors import UserError, is_out_of_memory


class Flags:
    """A Config that can tell a flag which was typed from one which was left at its default."""

    typed: frozenset[str] = frozenset()

    def gave(self, name: str) -> bool:
        return name in self.typed or getattr(self, name) != getattr(type(self), name, None)


def parse[T](config_type: type[T], args: Sequence[str], **options: Any) -> T:
    config = tyro.cli(config_type, args=args, **options)
    if isinstance(config, Flags):
        names = (re.sub("^--(no[-_])?|=.*", "", word) for word in args if word.startswith("--"))
        config.typed = frozenset(name.replace("-", "_") for name in names)
    return config


def run[T](main: Callable[[T], dict[str, Any]], config_type: type[T], smaller: str = "--batch") -> None:
    """Parse the flags, call `main`, and print its result. `smaller` is what to lower if memory runs out."""
    if hasattr(config_type, "micro_batch"):
        smaller = "--micro-batch, or pass --checkpoint-activations"
    os.environ.pop("MPLBACKEND", None)  # a notebook names one that our Python may lack, and we open no window
    if "triton" not in sys.modules:  # which would report its frozen objects as leaks
        gc.freeze()  # or each collection, and the exit, goes through all that torch has made
    try:
        result = main(parse(config_type, sys.argv[1:], description=sys.modules[main.__module__].__doc__))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory. Lower {smaller}")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
    devices.leave()
    if RANK == 0:
        print(json.dumps(result, default=str))


def command(module: str) -> str:
    """What a user types to run this module. Installed, its name starts with the package's."""
    return module.replace(".", " ") if "." in module else f"python {module}.py"


class Stderr:
    """A closed terminal, or a `tee` that Ctrl-C ended first, must not keep a job from saving."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


STDERR = Stderr()


def say(message: str, any_process: bool = False) -> None:
    if RANK == 0 or any_process:
        tqdm.write(message, file=STDERR)


def progress(label: str, count: int, initial: int = 0) -> tqdm:
    return tqdm(
        desc=label,
        total=count,
        initial=initial,
        disable=RANK > 0,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # keeps log files short
        dynamic_ncols=sys.stderr.isatty(),
        file=STDERR,
    )


SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGHUP", "SIGTERM")]


class Stop:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self.since = 0.0
        self.handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, the job should go on
                self.handlers[number] = signal.signal(number, self.note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def note(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number
            self.since = time.monotonic()
            if RANK == 0:
                with suppress(OSError):  # not `print`, which this handler may have interrupted
                    os.write(2, b"\nsaving after this step. Ctrl-C now would stop without saving\n")
        elif number == signal.SIGINT and time.monotonic() > self.since + 1:  # sooner, it is a launcher's echo
            raise KeyboardInterrupt

    def exit(self, step: int) -> NoReturn:
        say(f"stopped: saved step {step}. The same command resumes")
        sys.exit(128 + (self.received or signal.SIGTERM))
