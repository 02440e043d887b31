"""Ctrl-C, a closed terminal and a scheduler's SIGTERM: a loop notes them, and saves before it stops."""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

from support.cli import say
from support.parallel import RANK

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
