"""Locations, and the contract of both `FileSystem` implementations."""

import os
import stat

import pytest

from cfspark.engine.jvm import HadoopFileSystem
from cfspark.errors import InputError
from cfspark.filesystem import LocalFileSystem, decode_file_name, is_local, is_under, resolve_location


@pytest.fixture(params=["local", "hadoop"])
def file_system(request):
    return LocalFileSystem() if request.param == "local" else HadoopFileSystem(request.getfixturevalue("spark"))


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("hdfs:/x/", "hdfs:/x"),
        ("dbfs:/x", "dbfs:/x"),
        ("s3a://bucket/x", "s3a://bucket/x"),
        ("file://localhost/x", "/x"),
        ("file:///x/", "/x"),
        ("file:/x", "/x"),
        ("/orders-10:00.csv", "/orders-10:00.csv"),
    ],
)
def test_location_is_resolved_by_scheme(location, expected):
    assert (resolve_location(location), is_local(location)) == (expected, expected.startswith("/"))


def test_file_uri_with_a_remote_host_is_refused():
    with pytest.raises(InputError, match="host 'data'"):
        resolve_location("file://data/x")


def test_spark_file_names_compare_with_paths():
    assert is_under(decode_file_name("file:/a%20b/c.csv"), "/a b") and not is_under("/a bc/d.csv", "/a b")


def test_unreadable_file_is_not_reported_as_absent(monkeypatch):
    def deny_access(path):
        raise PermissionError(path)

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "stat", deny_access)
        LocalFileSystem().exists("/root/record.json")


def test_files_are_written_replaced_moved_and_removed(file_system, tmp_path):
    path, target = f"{tmp_path}/a/record.json", f"{tmp_path}/b/record.json"
    assert file_system.read_text(path) is None and file_system.list_directory(f"{tmp_path}/a") == []
    for text in ("first", "café"):
        file_system.write_text(path, text)
        assert file_system.read_text(path) == text and file_system.list_directory(f"{tmp_path}/a") == ["record.json"]
        file_system.move_path(path, target)
    assert (file_system.exists(path), file_system.read_bytes(target, 2, 1)) == (False, b"af")
    file_system.remove_path(f"{tmp_path}/b")
    assert not file_system.exists(target)


def test_only_the_first_exclusive_create_succeeds(file_system, tmp_path):
    path = f"{tmp_path}/key.json"
    assert [file_system.create_exclusive(path, text, private=True) for text in "ab"] == [True, False]
    assert (file_system.read_text(path), stat.S_IMODE(os.stat(path).st_mode)) == ("a", 0o600)
