"""Locations, and access to small files. `engine.jvm` implements the same protocol for remote locations."""

import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from cfspark.errors import InputError

OWNER_ONLY_MODE = 0o600


def resolve_location(location: str) -> str:
    """Return a local path or `file:` URI as an absolute path, and any other URI without its trailing slash.

    Raises:
        InputError: `location` is a `file:` URI with a remote host.
    """
    match = re.fullmatch(r"(?P<scheme>[A-Za-z][\w+.-]*):(?://(?P<host>[^/]*)|(?=/))(?P<path>.*)", location, re.DOTALL)
    if not match:
        return str(Path(location).expanduser().resolve())
    if match["scheme"].lower() != "file":
        return location.rstrip("/")
    if match["host"] not in (None, "", "localhost"):
        raise InputError(f"{location} names the host {match['host']!r}. Write a local path as file:///path.")
    return "/" + match["path"].strip("/")


def is_local(location: str) -> bool:
    """Return whether `location` is on this machine's file system."""
    return resolve_location(location).startswith("/")


def to_uri(location: str) -> str:
    """Return `location` with a scheme, because Spark's default file system may not be the local one."""
    resolved = resolve_location(location)
    return f"file://{resolved}" if is_local(resolved) else resolved


def escape_glob(path: str) -> str:
    """Return `path` as a pattern that matches only itself. Spark reads every input path as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def decode_file_name(name: str) -> str:
    """Convert Spark's `_metadata.file_path` to the form that `FileSystem.qualify_path` returns."""
    return re.sub("^file:/+", "/", unquote(name))


def is_under(path: str, directory: str) -> bool:
    """Return whether the qualified `path` equals the qualified `directory` or is inside it."""
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


class FileSystem(Protocol):
    """Operations on small files, by resolved location. A reader sees a written file whole or not at all."""

    def qualify_path(self, path: str) -> str:
        """Return the canonical spelling of `path`, with the default authority of a remote file system filled in."""

    def exists(self, path: str) -> bool:
        """Return whether `path` exists. An unreadable path raises an error instead of counting as absent."""

    def list_directory(self, directory: str) -> list[str]:
        """Return the sorted names that do not start with a dot; none if `directory` does not exist."""

    def read_text(self, path: str) -> str | None:
        """Return the UTF-8 content of `path`, or None if it does not exist."""

    def read_bytes(self, path: str, size: int, offset: int = 0) -> bytes:
        """Return up to `size` bytes from `offset`."""

    def write_text(self, path: str, text: str) -> None:
        """Create or replace `path` atomically."""

    def create_exclusive(self, path: str, text: str, private: bool = False) -> bool:
        """Create `path` atomically unless it exists, and return whether it was created.

        A `private` file is readable by its owner alone.
        """

    def make_private(self, path: str) -> None:
        """Make `path` readable by its owner alone."""

    def move_path(self, source: str, target: str) -> None:
        """Rename a file, replacing `target` and creating its directory."""

    def remove_path(self, path: str) -> None:
        """Delete a file or a directory tree, if it exists."""


class LocalFileSystem:
    """The `FileSystem` of local paths. It does not start Spark."""

    def qualify_path(self, path: str) -> str:
        return resolve_location(path)

    def exists(self, path: str) -> bool:
        try:
            os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return False
        return True

    def list_directory(self, directory: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(directory) if not name.startswith("."))
        except FileNotFoundError:
            return []

    def read_text(self, path: str) -> str | None:
        try:
            return Path(path).read_text("utf-8")
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_bytes(self, path: str, size: int, offset: int = 0) -> bytes:
        with open(resolve_location(path), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def write_text(self, path: str, text: str) -> None:
        self._write_temporary_file(path, text).replace(path)

    def create_exclusive(self, path: str, text: str, private: bool = False) -> bool:
        temporary_path = self._write_temporary_file(path, text, private)
        try:
            os.link(temporary_path, path)
        except FileExistsError:
            return False
        finally:
            temporary_path.unlink()
        return True

    def make_private(self, path: str) -> None:
        os.chmod(path, OWNER_ONLY_MODE)

    def move_path(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)

    def remove_path(self, path: str) -> None:
        if Path(path).is_dir():
            shutil.rmtree(path)
        else:
            Path(path).unlink(missing_ok=True)
            # Spark's writers leave a checksum file beside each local file.
            Path(path).with_name(f".{Path(path).name}.crc").unlink(missing_ok=True)

    def _write_temporary_file(self, path: str, text: str, private: bool = False) -> Path:
        temporary_path = Path(path).with_name(f".{uuid.uuid4().hex}")
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(OWNER_ONLY_MODE if private else 0o666)
        temporary_path.write_text(text, "utf-8")
        return temporary_path
