"""What both commands do as processes: messages, exit codes and signals."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from streamconv.errors import StreamconvError, UsageError, safe_text

# A thread may be stuck in a sync or on a dead mount. Leaving without it is as safe as being killed.
_SECONDS_TO_STOP = 1.2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def say(line: str) -> None:
    """A line on stderr. A closed terminal or log is no reason to abandon a conversion."""
    with suppress(OSError):
        print(safe_text(line), file=sys.stderr, flush=True)


def run(program: str, command: Callable[[], int]) -> int:
    logging.getLogger().addHandler(logging.NullHandler())  # Storage libraries log tracebacks and URLs.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    stopped = (
        f"{program}: stopped. Run the same command again to go on; a conversion keeps its finished shards"
    )
    received: list[int] = []

    told = threading.Lock()

    def tell_once() -> None:
        if told.acquire(blocking=False):
            say(stopped)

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
        code = command()
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        tell_once()
        return 128 + (received[0] if received else signal.SIGINT)
    except StreamconvError as error:
        say(f"{program}: error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        say(f"{program}: error: out of memory; lower --max-memory")
        return 1
    except OSError as error:  # The library reports its own, so this one is from stdout.
        if not isinstance(error, BrokenPipeError):
            say(f"{program}: error: cannot print the result: {error.strerror}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        return 1
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
