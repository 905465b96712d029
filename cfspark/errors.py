"""The errors that a user can act on. Each has the exit code of the command that it stops."""

EXIT_RETRYABLE = 1


class CfsparkError(Exception):
    """A failure that may be transient, so that a retry can succeed."""

    exit_code = EXIT_RETRYABLE


class InputError(CfsparkError, ValueError):
    """A setting, a file or the installation is wrong. A retry would fail in the same way."""

    exit_code = 2


class ReleaseRefused(CfsparkError):
    """A release was not made live. The previous release stays live."""

    exit_code = 3
