"""The files of the running interpreter, and the scripts that make a copy of it independent of its location."""

import os
import sys
import sysconfig
import zoneinfo
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PYTHON_NAME = f"python{sysconfig.get_python_version()}{sysconfig.get_config_var('abi_thread') or ''}"
STDLIB_DIRECTORY = PurePosixPath(sys.platlibdir, PYTHON_NAME)
SITE_DIRECTORY = STDLIB_DIRECTORY / "site-packages"
LIBRARY_DIRECTORY = PurePosixPath("lib")
ZONEINFO_DIRECTORY = PurePosixPath("share/zoneinfo")
# Third-party packages, build files, tests and terminal or graphical interfaces.
EXCLUDED_STDLIB_PATTERNS = (
    *("site-packages", "dist-packages", "sitecustomize.py", "__pycache__", "config-*", "ensurepip", "test", "_test*"),
    *("idlelib", "tkinter", "turtledemo", "_tkinter.*", "_curses*.so", "readline.*.so"),
)
# The executable's rpath may be absolute or missing, so LD_LIBRARY_PATH locates libpython and the other libraries.
LAUNCHER = f"""#!/bin/sh
prefix=$(CDPATH= cd -P -- "$(dirname -- "$0")/.." && pwd) || exit
export LD_LIBRARY_PATH="$prefix/{LIBRARY_DIRECTORY}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
export PYTHONHOME="$prefix" PYTHONNOUSERSITE=1 PYTHONTZPATH="$prefix/{ZONEINFO_DIRECTORY}"
exec "$prefix/bin/{PYTHON_NAME}" "$@"
"""
SITE_CUSTOMISATION = """# Debian's interpreter does not search site-packages outside a virtual environment.
import os, site, sys

if (directory := os.path.join(os.path.dirname(__file__), "site-packages")) not in sys.path:
    site.addsitedir(directory)
"""
GENERATED_SCRIPTS = {PurePosixPath("bin/python"): LAUNCHER, STDLIB_DIRECTORY / "sitecustomize.py": SITE_CUSTOMISATION}


def collect_interpreter_files() -> dict[PurePosixPath, Path]:
    """Return the executable, the standard library and the time zone database, by their path in the archive."""
    files = {PurePosixPath("bin", PYTHON_NAME): Path("/proc/self/exe").resolve()}
    base_prefixes = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    for key in ("stdlib", "platstdlib"):
        directory = Path(sysconfig.get_path(key, vars=base_prefixes))
        files |= _list_files(directory, STDLIB_DIRECTORY, EXCLUDED_STDLIB_PATTERNS)
    if zoneinfo_directory := next(filter(os.path.isdir, zoneinfo.TZPATH), None):
        files |= _list_files(Path(zoneinfo_directory), ZONEINFO_DIRECTORY, ("posix", "right", "localtime"))
    return files


def _list_files(
    directory: Path, target: PurePosixPath, excluded_patterns: tuple[str, ...]
) -> Iterator[tuple[PurePosixPath, Path]]:
    for path in directory.iterdir():
        if any(map(path.match, excluded_patterns)):
            continue
        if path.is_dir():
            yield from _list_files(path, target / path.name, excluded_patterns)
        elif path.is_file():
            yield target / path.name, path
