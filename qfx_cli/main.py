"""The console script: runs a subcommand, and maps exceptions to a one-line message and an exit status."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from .parser import UsageError, parse_arguments
from .terminal import get_qfx_exception, print_message, show_timer, silence_libraries, use_transient_progress_bars

_EXIT_FAILURE, _EXIT_USAGE, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    is_debug = False
    try:
        arguments = parse_arguments(argv)
        is_debug = arguments.debug
        with contextlib.nullcontext() if is_debug else silence_libraries():
            is_successful = _run_command(arguments)
        sys.stdout.flush()
        return 0 if is_successful else _EXIT_FAILURE
    except UsageError as error:
        print_message("error", error)
        return _EXIT_USAGE
    except KeyboardInterrupt:
        print_message("error", "interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        return _EXIT_BROKEN_PIPE
    except Exception as error:
        if is_debug:
            raise
        if isinstance(error, (get_qfx_exception("QfxError"), OSError)):
            print_message("error", error)
        else:
            first_line = str(error).strip().partition("\n")[0]
            print_message("error", f"{type(error).__name__}: {first_line} (--debug shows the traceback)")
        return _EXIT_FAILURE


def _run_command(arguments: argparse.Namespace) -> bool:
    """Imports and runs the subcommand. Returns False if a kernel check failed; other failures raise."""
    if arguments.command == "check":
        with show_timer("Importing libraries"):
            from .check_command import run_check
        return run_check(arguments)
    with show_timer("Importing libraries"):
        from qfx.api import require_transformers

        require_transformers(f"qfx {arguments.command}")
        from .model_commands import COMMANDS
    with use_transient_progress_bars():
        COMMANDS[arguments.command](arguments)
    return True
