"""The entry point of the `cfspark` command: logging and exit codes."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from cfspark.cli.arguments import build_parser
from cfspark.cli.error_handling import classify_error
lazy from cfspark.cli.commands import execute_command

EXIT_INTERRUPTED = 128 + signal.SIGINT


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = "".join(character if character.isprintable() else " " for character in record.getMessage())
        if record.levelno > logging.INFO:
            message = f"{record.levelname.lower()}: {message}"
        print(message, file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The command line without the program name; by default `sys.argv[1:]`.

    Returns:
        The exit code: 0 for success, 1 for a failure that a retry may fix, 2 for bad settings or input, and 3 for a
        refused release.
    """
    log = logging.getLogger("cfspark")
    log.handlers = [_StderrHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        options = build_parser().parse_args(arguments)
        execute_command(options)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if os.environ.get("CFSPARK_DEBUG"):
            raise
        classified_error = classify_error(error)
        log.error("%s", classified_error)
        return classified_error.exit_code
    return 0
