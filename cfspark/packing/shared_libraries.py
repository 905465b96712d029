"""The shared libraries that packed binaries load from outside the archive."""

import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from cfspark.errors import InputError

# The C library must match the node's dynamic loader, so it is never packed.
C_LIBRARY_PATTERN = re.compile(r"(ld-.*|lib(c|m|mvec|dl|rt|util|pthread|resolv|anl)\.so\.\d+|libc\.musl-.*)")
LDD_LINE_PATTERN = re.compile(r"^\s+([^\s/]+) => (/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


def find_external_libraries(files: Collection[Path]) -> dict[str, Path]:
    """Return, by soname, the libraries that the binaries among `files` load and that are not among `files`.

    Where binaries resolve a soname to different files, the earliest binary decides, as in a process that loads both.

    Raises:
        InputError: `ldd` is not installed.
    """
    binaries = dict.fromkeys(path.resolve() for path in files if _is_elf_file(path))
    try:
        # The exit code is not 0 if any file is linked statically, and the other files are still listed.
        output = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    except FileNotFoundError:
        raise InputError(
            "No ldd command was found on PATH. `cfspark pack` needs it to list shared libraries."
        ) from None
    libraries: dict[str, Path] = {}
    for soname, location in LDD_LINE_PATTERN.findall(output):
        if not C_LIBRARY_PATTERN.fullmatch(soname) and (path := Path(location).resolve()) not in binaries:
            libraries.setdefault(soname, path)
    return libraries


def _is_elf_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
