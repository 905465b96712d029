"""Conversion of any exception, such as a JVM stack trace, to a one-line error with an exit code."""

import re

from cfspark.errors import CfsparkError, InputError

INPUT_ERROR_PATTERN = re.compile(
    r"FAILED_READ_FILE\.(PARQUET_COLUMN|CANNOT_READ_FILE_FOOTER)|INVALID_DATETIME_PATTERN|DATETIME_PATTERN_RECOGNITION"
    r"|PARQUET_TYPE_|TextParsingException|not a gzip file|Unexpected end of input stream|COLUMN_ALREADY_EXISTS"
    r"|No FileSystem for scheme|S3AFileSystem not found|Incomplete HDFS URI|PYTHON_VERSION_MISMATCH|ModuleNotFoundError"
)
EXCEPTION_LINE_PATTERN = re.compile(r"(: |Caused by: )?[\w.$]*(Error|Exception)\b")
PATH_ERRORS = PermissionError, NotADirectoryError, IsADirectoryError, FileNotFoundError
MAX_LINE_LENGTH = 400


def classify_error(error: Exception) -> CfsparkError:
    """Return `error` as an InputError if a retry cannot help, and otherwise as a CfsparkError."""
    if isinstance(error, CfsparkError):
        return error
    lines = [line.strip() for line in str(error).splitlines()]
    lines = [line for line in lines if line and not line.startswith("at ")]
    exception_lines = list(filter(EXCEPTION_LINE_PATTERN.match, lines))
    input_error_lines = list(filter(INPUT_ERROR_PATTERN.search, lines))
    summary = (input_error_lines or exception_lines or lines or [type(error).__name__])[0]
    distinct_lines = dict.fromkeys([summary, *exception_lines[-1:]])  # the last one is the root cause
    message = " ".join(line.removeprefix(": ")[:MAX_LINE_LENGTH] for line in distinct_lines)
    if input_error_lines or isinstance(error, PATH_ERRORS):
        return InputError(message)
    return CfsparkError(f"{message} (CFSPARK_DEBUG=1 shows the stack trace)")
