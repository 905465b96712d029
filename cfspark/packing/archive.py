"""Writes the archive, with bytecode for every module."""

import io
import marshal
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path, PurePosixPath

from cfspark.errors import InputError
from cfspark.packing.distributions import collect_package_files
from cfspark.packing.interpreter import GENERATED_SCRIPTS, LIBRARY_DIRECTORY, SITE_DIRECTORY, collect_interpreter_files
from cfspark.packing.shared_libraries import find_external_libraries

ARCHIVE_SUFFIXES = ".tar.gz", ".tgz"  # Spark and YARN select the format by the suffix.
COMPRESSION_LEVEL = 1
# PEP 552: Python does not validate such a file, so it stays in use if unpacking changes the source's mtime.
UNCHECKED_HASH_FLAGS = (1).to_bytes(4, "little")


def pack_environment(output: str) -> int:
    """Create or replace the archive `output` atomically, and return its size in bytes.

    Raises:
        InputError: `output` is not a local .tar.gz path in an existing directory, the platform is not Linux, or a
            dependency cannot be packed.
    """
    path = _validate_output(output)
    if sys.platform != "linux":
        raise InputError(f"`cfspark pack` copies the running interpreter, so it requires Linux, not {sys.platform}.")
    files = collect_interpreter_files()
    files |= {SITE_DIRECTORY / name: source for name, source in collect_package_files().items()}
    files |= {LIBRARY_DIRECTORY / name: source for name, source in find_external_libraries(files.values()).items()}
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        _write_archive(temporary_path, files)
        temporary_path.replace(path)
    return path.stat().st_size


def _validate_output(output: str) -> Path:
    path = Path(output).expanduser()
    if "://" in output:
        raise InputError(f"OUTPUT must be a local path, not the URI {output}. Upload the archive afterwards.")
    if not path.name.endswith(ARCHIVE_SUFFIXES):
        raise InputError(f"OUTPUT must end in {' or '.join(ARCHIVE_SUFFIXES)}, but is {output!r}.")
    if path.is_dir():
        raise InputError(f"OUTPUT {output} is a directory.")
    if not path.parent.is_dir():
        raise InputError(f"The directory {path.parent} of OUTPUT does not exist.")
    return path


def _write_archive(path: Path, files: Mapping[PurePosixPath, Path]) -> None:
    mtime = int(time.time())
    with tarfile.open(path, "w:gz", compresslevel=COMPRESSION_LEVEL) as archive:

        def add_file(name: PurePosixPath, content: bytes) -> None:
            member = tarfile.TarInfo(str(name))
            member.size, member.mtime = len(content), mtime
            member.mode = 0o755 if name.parts[0] == "bin" else 0o644
            archive.addfile(member, io.BytesIO(content))

        for name, script in GENERATED_SCRIPTS.items():
            add_file(name, script.encode())
        for name, source in sorted(files.items()):
            add_file(name, content := source.read_bytes())
            if name.suffix == ".py" and (bytecode := _compile_module(source, content)):
                add_file(name.parent / "__pycache__" / f"{name.stem}.{sys.implementation.cache_tag}.pyc", bytecode)


def _compile_module(path: Path, content: bytes) -> bytes | None:
    """Return the .pyc content of a module, or None if it is not valid Python. The loader reuses cached bytecode."""
    try:
        with warnings.catch_warnings(action="ignore"):
            code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    except SyntaxError:
        return None
    return MAGIC_NUMBER + UNCHECKED_HASH_FLAGS + source_hash(content) + marshal.dumps(code)
