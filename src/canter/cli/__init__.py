"""The `canter` command. Nothing heavy is imported until a command needs it."""

import argparse
import atexit
import gc
import importlib
import io
import json
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import metadata
from typing import Any

from canter.core.console import discard_output, say
from canter.core.errors import CanterError, CanterWarning, suggestion

COMMANDS = {
    "train": "Train an algorithm on an environment",
    "resume": "Continue or extend a run",
    "eval": "Score a trained policy",
    "record": "Film a trained policy as MP4, GIF or PNG frames",
    "export": "Write a trained policy as ONNX or C",
    "study": "Run algorithms x environments x settings x seeds",
    "tune": "Search for good settings",
    "report": "Write one HTML page on a folder of runs",
    "estimate": "Estimate a policy's return from logged data",
    "check": "Find what is wrong or slow about an environment",
    "list": "Show the algorithms and their presets",
}
# Each command's module in canter.cli.commands, whose `run_NAME` takes the remaining words and gives the exit status.
_MODULES = {
    **dict.fromkeys(["train", "resume"], "training"),
    **dict.fromkeys(["eval", "record", "export"], "policies"),
    **dict.fromkeys(["study", "tune", "report"], "studies"),
}

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is the command's own, and collecting PyTorch's modules at its exit takes a second.
        atexit.register(gc.freeze)
    try:
        with _plain_warnings(), _printable_output():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except CanterError as error:
        say("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith("canter."):
            raise  # The user's own pipe, such as one to a simulator.
        discard_output(sys.stdout)
        return _PIPE_CLOSED


def print_rows(heading: str, rows: Iterable[tuple[str, str]]) -> None:
    print(heading)
    for label, text in rows:
        print(f"  {label:<13} {textwrap.indent(text, ' ' * 16).strip()}")


def print_json(document: Any) -> None:
    """Strict JSON, in which a number that is not finite is null."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), allow_nan=False))


def _dispatch(words: Sequence[str]) -> int:
    if words and words[0] in COMMANDS:
        module = importlib.import_module(f"canter.cli.commands.{_MODULES.get(words[0], words[0])}")
        status: int = getattr(module, f"run_{words[0]}")(words[1:])
        return status
    if words and not words[0].startswith("-"):
        raise CanterError(
            f"There is no command {words[0]!r}.{suggestion(words[0], COMMANDS)} Choose from {', '.join(COMMANDS)}."
        )
    parser = argparse.ArgumentParser(
        prog="canter",
        description="Deep reinforcement learning. Start with: canter train ppo CartPole-v1",
        epilog="`canter COMMAND --help` describes a command.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if parser.parse_args(words).version:
        print(f"canter {metadata.version('canter')}")
    else:
        parser.print_help()
    return 0


@contextmanager
def _printable_output() -> Iterator[None]:
    """A command prints its result plainly, so that a reader who leaves early ends it, as with any other command."""
    is_open = sys.stdout is not None and not getattr(sys.stdout, "closed", False)
    with redirect_stdout(sys.stdout if is_open else io.StringIO()) as output:
        if isinstance(output, io.TextIOWrapper) and output.errors in ("strict", "surrogateescape"):
            output.reconfigure(errors="backslashreplace")
        try:
            yield
        finally:
            output.flush()  # At exit, a closed pipe could no longer be kept quiet.


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Canter's warnings are about the run, so the line of source that raised them is no help."""
    usual, shown = warnings.showwarning, set()

    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, CanterWarning):
            usual(message, category, *place)
        elif str(message) not in shown:
            shown.add(str(message))
            say(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield
