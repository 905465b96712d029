"""Py4J calls other than those on RDDs: Hadoop's file systems, versions, and the JVM's console."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy from py4j.protocol import Py4JJavaError
lazy from pyspark.sql import SparkSession

from cfspark.filesystem import OWNER_ONLY_MODE, FileSystem, LocalFileSystem, is_local

# These stores publish an object when its stream closes, and implement a rename as a copy and a delete.
OBJECT_STORE_SCHEMES = {"s3", "s3a", "gs"}
MAX_JAVA_ARRAY_LENGTH = 2**31 - 9


def get_file_system(location: str, get_spark: Callable[[], SparkSession]) -> FileSystem:
    """Return the file system of `location`. `get_spark` is called only for a remote location."""
    return LocalFileSystem() if is_local(location) else HadoopFileSystem(get_spark())


def get_java_version(spark: SparkSession) -> str:
    """Return the driver's Java version."""
    jvm: Any = spark._jvm
    return jvm.System.getProperty("java.version")


def get_delta_version(spark: SparkSession) -> str | None:
    """Return the version of the Delta jar that the driver has loaded, or None if it has none."""
    jvm: Any = spark._jvm
    try:
        package = jvm.org.apache.spark.util.Utils.classForName("io.delta.package$", True, False)
    except Py4JJavaError:
        return None
    return package.getField("MODULE$").get(None).VERSION()


@contextmanager
def silence_scala_console(spark: SparkSession) -> Iterator[None]:
    """Discard what Scala code prints in this thread. Delta's VACUUM prints to the standard output."""
    jvm: Any = spark._jvm
    console = getattr(jvm.scala, "Console$").__getattr__("MODULE$")
    previous_stream = console.out()
    console.setOutDirect(jvm.java.io.PrintStream(jvm.java.io.OutputStream.nullOutputStream()))
    try:
        yield
    finally:
        console.setOutDirect(previous_stream)


class HadoopFileSystem:
    """The `FileSystem` of any URI that the session's Hadoop configuration supports."""

    def __init__(self, spark: SparkSession) -> None:
        gateway: Any = spark.sparkContext._gateway
        self._gateway = gateway
        self._hadoop = gateway.jvm.org.apache.hadoop
        self._configuration = spark._jsparkSession.sessionState().newHadoopConf()
        self._create_path = self._hadoop.fs.Path

    def qualify_path(self, path: str) -> str:
        file_system, java_path = self._resolve_path(path)
        return file_system.makeQualified(java_path).toString()

    def exists(self, path: str) -> bool:
        file_system, java_path = self._resolve_path(path)
        return file_system.exists(java_path)

    def list_directory(self, directory: str) -> list[str]:
        file_system, java_path = self._resolve_path(directory)
        if not file_system.exists(java_path):
            return []
        names = [status.getPath().getName() for status in file_system.listStatus(java_path)]
        return sorted(name for name in names if not name.startswith("."))

    def read_text(self, path: str) -> str | None:
        try:
            return self.read_bytes(path, MAX_JAVA_ARRAY_LENGTH).decode()
        except Py4JJavaError:
            if self.exists(path):
                raise
            return None

    def read_bytes(self, path: str, size: int, offset: int = 0) -> bytes:
        file_system, java_path = self._resolve_path(path)
        commons_io = self._gateway.jvm.org.apache.commons.io
        stream = file_system.open(java_path)
        try:
            stream.seek(offset)
            # Py4J transfers a string about a hundred times faster than a byte array.
            text = commons_io.IOUtils.toString(commons_io.input.BoundedInputStream(stream, size), "ISO-8859-1")
            return text.encode("latin-1")
        finally:
            stream.close()

    def write_text(self, path: str, text: str) -> None:
        self._write_file(path, text, overwrite=True)

    def create_exclusive(self, path: str, text: str, private: bool = False) -> bool:
        try:
            self._write_file(path, text, overwrite=False, private=private)
        except Py4JJavaError:
            if not self.exists(path):
                raise
            return False
        return True

    def make_private(self, path: str) -> None:
        file_system, java_path = self._resolve_path(path)
        file_system.setPermission(java_path, self._hadoop.fs.permission.FsPermission(f"{OWNER_ONLY_MODE:o}"))

    def move_path(self, source: str, target: str) -> None:
        file_system, target_path = self._resolve_path(target)
        file_system.mkdirs(target_path.getParent())
        self._rename_file(source, target, overwrite=True)

    def remove_path(self, path: str) -> None:
        file_system, java_path = self._resolve_path(path)
        file_system.delete(java_path, True)

    def _resolve_path(self, path: str) -> tuple[Any, Any]:
        java_path = self._create_path(path)
        return java_path.getFileSystem(self._configuration), java_path

    def _write_file(self, path: str, text: str, overwrite: bool, private: bool = False) -> None:
        file_system, java_path = self._resolve_path(path)
        if path.partition(":")[0] in OBJECT_STORE_SCHEMES:
            builder = file_system.createFile(java_path).recursive().overwrite(overwrite)
            # S3A then sends If-None-Match, so that the store itself rejects the second of two writers.
            builder.opt("fs.option.create.conditional.overwrite", not overwrite)
            _write_stream(builder.build(), text)
            return
        temporary_path = f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}"
        stream = file_system.create(self._create_path(temporary_path))
        try:
            if private:
                self.make_private(temporary_path)
            _write_stream(stream, text)
            self._rename_file(temporary_path, path, overwrite)
        except Py4JJavaError:
            self.remove_path(temporary_path)
            raise

    def _rename_file(self, source: str, target: str, overwrite: bool) -> None:
        file_system, source_path = self._resolve_path(source)
        rename_option = self._hadoop.fs.Options.Rename
        options = self._gateway.new_array(rename_option, 1)
        options[0] = rename_option.OVERWRITE if overwrite else rename_option.NONE
        self._hadoop.fs.FileUtil.rename(file_system, source_path, self._create_path(target), options)


def _write_stream(stream: Any, text: str) -> None:
    stream.write(bytearray(text.encode()))
    stream.close()
