"""Files that describe an export, such as manifests and checksum lists."""

import re

from cfspark.errors import InputError

SIDECAR_NAME_PATTERN = re.compile(
    r"(manifest|metadata|schema|summary|checksum|(md5|sha\d+)sum|success|licen[cs]e|changelog|notes|export_info)[^/]*$"
    r"|\.(log|xml)$",
    re.IGNORECASE,
)


class NotDataError(InputError):
    """A readable file does not have the source's columns. It is skipped if it has the name of a sidecar."""


class SidecarError(NotDataError):
    """The content of a file shows that it is a sidecar, whatever its name."""


def has_sidecar_name(path: str) -> bool:
    """Return whether the file name in `path` suggests a sidecar. Such a file is still read if it has the id columns."""
    return SIDECAR_NAME_PATTERN.search(path) is not None
