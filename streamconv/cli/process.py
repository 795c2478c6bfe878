"""What the commands do as processes: messages, exit codes and signals."""

from __future__ import annotations

import ctypes
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import streamconv
from streamconv.basics import system
from streamconv.basics.errors import StreamconvError, UsageError, safe_text

# A thread may be stuck in a sync or on a dead mount. Leaving without it is as safe as being killed.
_SECONDS_TO_STOP = 1.2
_M_ARENA_MAX = -8  # From glibc's malloc.h.


def say(line: str) -> None:
    """A line on stderr. A closed terminal or log is no reason to abandon a conversion."""
    write_to_stderr(f"{safe_text(line)}\n")


def write_to_stderr(text: str) -> None:
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        _silence(sys.stderr)


def _silence(stream: TextIO) -> None:
    """Python flushes again at exit, and would complain."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _stand_in_for_closed_streams() -> None:
    """Otherwise a file that we open would get the closed stream's number, and be printed into."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            try:
                os.fstat(number)
            except OSError:
                os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def _print_as_json(error: StreamconvError) -> None:
    import json

    from streamconv.cli.json_form import json_form

    kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in streamconv.__all__)
    failure = {"error": {"type": kind, "message": str(error), "retry": error.retry}}
    try:
        print(json.dumps(json_form(error.result or {}) | failure, indent=2), flush=True)
    except (OSError, ValueError):
        _silence(sys.stdout)


def run(program: str, command: Callable[[], int], as_json: bool) -> int:
    _stand_in_for_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    stopped = "stopped. Run the same command again to go on; a conversion keeps its finished shards"
    received: list[int] = []

    told = threading.Lock()

    def tell_once() -> None:
        if told.acquire(blocking=False):
            say(f"{program}: {stopped}")
            if as_json:
                _print_as_json(StreamconvError(stopped, retry=True))

    def leave_now() -> None:
        tell_once()
        os._exit(128 + received[0])

    deadline = threading.Timer(_SECONDS_TO_STOP, leave_now)
    deadline.daemon = True

    def stop(number: int, _: object) -> None:
        if not received:  # A second signal must not break into the tidying up.
            received.append(number)
            deadline.start()
            raise KeyboardInterrupt

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        _silence_libraries()
        if system.process_is_ours and any("://" in word for word in sys.argv):
            _share_one_heap()
        code = command()
        sys.stdout.flush()
        return code
    except BaseException as caught:
        # A signal may surface as another error, such as an ImportError while numpy loads.
        if received or isinstance(caught, KeyboardInterrupt):
            tell_once()
            return 128 + (received[0] if received else signal.SIGINT)
        if isinstance(caught, OSError):  # The library reports its own, so this one is from stdout.
            if not isinstance(caught, BrokenPipeError):
                say(f"{program}: error: cannot print the result: {caught.strerror}")
            _silence(sys.stdout)
            return 1
        error = (
            StreamconvError("the system has less memory than --max-memory allows; lower it")
            if isinstance(caught, MemoryError)
            else caught
        )
        if not isinstance(error, StreamconvError):
            raise
        say(f"{program}: error: {error}")
        if as_json:
            _print_as_json(error)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        if not received:  # Otherwise we are on our way out, and a second signal must not print a traceback.
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _silence_libraries() -> None:
    """Storage libraries log tracebacks and URLs, and draw progress bars of their own."""
    import logging

    logging.getLogger().addHandler(logging.NullHandler())
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _share_one_heap() -> None:
    """glibc would give the threads of requests many heaps, and each keeps some MiB of freed buffers."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
