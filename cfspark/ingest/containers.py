"""Access to input files: their first bytes on the driver, and their paths and options for Spark's readers."""

import bz2
import gzip
import io
import uuid
import zlib
from collections.abc import Callable
from compression import zstd
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyspark.sql import DataFrameReader, SparkSession

from cfspark.config.sources import Table
from cfspark.engine.text import decode_text
from cfspark.errors import InputError
from cfspark.filesystem import FileSystem, escape_glob
from cfspark.ingest.listing import FileInfo, strip_compression_suffix

HEAD_BYTES = 1 << 15
# Hadoop's default local file system cannot build the checksum file's path for a name that contains a colon.
RAW_LOCAL_OPTIONS = {"fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem", "fs.file.impl.disable.cache": "true"}


@dataclass(frozen=True)
class Codec:
    """A compression format. A decoder may need `block_bytes` of input before it produces any output."""

    suffix: str
    signatures: tuple[bytes, ...]
    open_stream: Callable[[io.BytesIO], Any]
    block_bytes: int


CODECS = (
    Codec(".gz", (b"\x1f\x8b",), gzip.open, 0),
    Codec(".bz2", tuple(b"BZh%d" % level for level in range(1, 10)), bz2.open, 1 << 20),
    Codec(".zst", (b"\x28\xb5\x2f\xfd",), zstd.open, 1 << 18),
)


@dataclass(frozen=True)
class Head:
    """The decompressed start of a file. `is_complete` is true if it is the whole file."""

    data: bytes
    is_complete: bool


@dataclass(frozen=True)
class Container:
    """One input file, opened on the driver to detect its layout."""

    spark: SparkSession
    table: Table
    file: FileInfo
    file_system: FileSystem

    @cached_property
    def first_bytes(self) -> bytes:
        return self.read_bytes(HEAD_BYTES)

    @cached_property
    def codec(self) -> Codec | None:
        return next((codec for codec in CODECS if self.first_bytes.startswith(codec.signatures)), None)

    @cached_property
    def head(self) -> Head:
        return self.read_head(HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        return self.decode_head(self.head)

    def get_alias_suffix(self) -> str | None:
        """Return the suffix from which Spark would infer the actual codec, or None if the file name has it."""
        actual_suffix = self.file.path.removeprefix(strip_compression_suffix(self.file.path))
        expected_suffix = self.codec.suffix if self.codec else ""
        return None if actual_suffix == expected_suffix else expected_suffix

    def read_bytes(self, size: int, offset: int = 0) -> bytes:
        """Return up to `size` stored bytes from `offset`, or raise InputError."""
        try:
            return self.file_system.read_bytes(self.file.path, size, offset)
        except OSError as error:
            raise InputError(f"Cannot read {self.file.path}: {error}") from None

    def read_head(self, size: int) -> Head:
        """Return up to `size` decompressed bytes, or raise InputError if the compressed stream is corrupt."""
        stored_size = size + self.codec.block_bytes if self.codec else size
        stored = self.first_bytes if stored_size == HEAD_BYTES else self.read_bytes(stored_size)
        is_complete = len(stored) >= self.file.size
        if not self.codec:
            return Head(stored, is_complete)
        data = b""
        try:
            with self.codec.open_stream(io.BytesIO(stored)) as stream:
                while len(data) < size and (chunk := stream.read1(size - len(data))):
                    data += chunk
        except (EOFError, OSError, zlib.error, zstd.ZstdError) as error:
            if is_complete or not data:
                raise InputError(f"Cannot decompress {self.file.path}: {error}") from None
        return Head(data, is_complete and len(data) < size)

    def decode_head(self, head: Head) -> str:
        """Decode `head` with the configured encoding, or raise InputError if the result is not text."""
        encoding = self.table.encoding
        if encoding == "utf-8":
            text = head.data.decode(encoding, "replace")
        else:
            text = decode_text(self.spark, head.data, encoding)
        if "\0" in text:
            raise InputError(f'{self.file.path} is not {encoding} text. Set its `format`, or `encoding = "utf-16"`.')
        return text.lstrip("\ufeff")


class FileGroup:
    """Files that one Spark scan reads.

    Spark infers compression from the file name. If `alias_suffix` is not None, each file is therefore read through a
    Hadoop ViewFs link whose name has that suffix.

    Attributes:
        files: The files.
        scan_names: The `_metadata.file_path` of each file's rows.
        paths: The arguments for the reader's `load`.
    """

    def __init__(self, files: list[FileInfo], alias_suffix: str | None = None) -> None:
        self.files = files
        self.scan_names = [file.name for file in files]
        self.paths = [escape_glob(file.path) for file in files]
        self._options: dict[str, str] = {}
        if any(file.path.startswith("file:") and ":" in file.path.rpartition("/")[2] for file in files):
            self._options |= RAW_LOCAL_OPTIONS
        if alias_suffix is not None:
            mount_table = f"cfspark{uuid.uuid4().hex}"
            links = {f"/{index}{alias_suffix}": file.name for index, file in enumerate(files)}
            self._options |= {f"fs.viewfs.mounttable.{mount_table}.link.{link}": uri for link, uri in links.items()}
            self.scan_names = self.paths = [f"viewfs://{mount_table}{link}" for link in links]

    def create_reader(self, spark: SparkSession) -> DataFrameReader:
        """Return a reader that can open `paths`."""
        return spark.read.options(**self._options)
