"""A reader finds one whole release at every step of a re-export. The tables are written by Arrow instead of Spark."""

import uuid
from datetime import date
from hashlib import sha256
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cfspark.errors import InputError
from cfspark.filesystem import LocalFileSystem
from cfspark.schemas.export_files import ExportedFile
from cfspark.schemas.exports import Manifest
from cfspark.schemas.models import FactorRecord, MatrixStatsRecord, ObjectiveRecord
from cfspark.storage import export, export_reader
from cfspark.storage.export_reader import read_export
from cfspark.storage.table_store import TableStore

TABLES = ["recommendations", "popular"]
MODEL = FactorRecord(
    settings={},
    objective=dict.fromkeys(ObjectiveRecord.model_fields, 0) | {"kind": "implicit"},
    rank=1,
    biased=False,
    stats=dict.fromkeys(MatrixStatsRecord.model_fields, 0),
    item_gram=[[1]],
)


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def write_release(tmp_path, monkeypatch):
    def write_table(release_id, location, file_format, file_system):
        Path(location).mkdir(parents=True)
        files = []
        for path in (Path(location, f"part-{uuid.uuid4()}.parquet") for _ in range(2)):
            pq.write_table(pa.table({"release": [release_id]}), path)
            files.append(
                ExportedFile(name=path.name, row_count=1, size=1, sha256=sha256(path.read_bytes()).hexdigest())
            )
        return files

    def write(release_id, tables=TABLES):
        manifest = Manifest(release_id=release_id, day=date.min, file_format="parquet", tables=tables, model=MODEL)
        store = TableStore(str(tmp_path / "root"), lambda: None)
        export.write_export(store, dict.fromkeys(tables, release_id), str(tmp_path / "export"), manifest)

    monkeypatch.setattr(export, "_write_table", write_table)
    return write


def read_whole_release(directory):
    manifest, tables = read_export(directory)
    assert {name: table["release"].to_pylist() for name, table in tables.items()} == dict.fromkeys(
        TABLES, [manifest["release_id"]] * 2
    )
    return manifest["release_id"]


def intercept_changes(patch, callback):
    for name in ("write_text", "move_path", "remove_path"):

        def change_file(*arguments, original=getattr(LocalFileSystem, name)):  # noqa: B008
            original(*arguments)
            callback()

        patch.setattr(LocalFileSystem, name, change_file)


def test_export_killed_after_any_step_is_whole_and_the_next_export_completes(tmp_path, write_release, monkeypatch):
    directory = tmp_path / "export"
    write_release("old")
    (own_file := directory / "popular/README.txt").write_text("kept")
    visible_releases = set()
    for kill_step in count():
        steps = count()

        def kill_at_step(steps=steps, kill_step=kill_step):
            if next(steps) == kill_step:
                raise SimulatedKill

        try:
            with monkeypatch.context() as patch:
                intercept_changes(patch, kill_at_step)
                write_release("new")
            break
        except SimulatedKill:
            visible_releases.add(read_whole_release(directory))
        if (directory / "manifest.json").exists():  # the contract for readers of the plain directories
            parts = [pq.read_table(path)["release"][0].as_py() for path in directory.glob("[!_]*/part-*")]
            assert len(parts) == 4 and len(set(parts)) == 1
        write_release("old")
        assert read_whole_release(directory) == "old" and len(list(directory.rglob("part-*"))) == 4
    assert visible_releases == {"old", "new"} and kill_step > 10 and own_file.exists()


@pytest.mark.parametrize("read_index", range(6))
def test_export_replaced_in_the_middle_of_a_read_is_read_again(tmp_path, write_release, monkeypatch, read_index):
    write_release("old")
    reads, read_file = count(), export_reader._read_first_existing

    def replace_and_read(paths):
        if next(reads) == read_index:
            write_release("new")
        return read_file(paths)

    monkeypatch.setattr(export_reader, "_read_first_existing", replace_and_read)
    assert read_whole_release(tmp_path / "export") == "new"


def test_other_data_and_missing_files_are_reported(tmp_path, write_release):
    with pytest.raises(InputError, match="holds no finished export"):
        read_export(tmp_path / "export")
    write_release("old")
    with pytest.raises(InputError, match="holds other data"):
        write_release("new", ["predictions"])
    path = next(tmp_path.glob("export/popular/part-*"))
    for damage_file in (lambda: pq.write_table(pa.table({"release": ["edited"]}), path), path.unlink):
        damage_file()
        with pytest.raises(InputError, match="popular are missing or damaged"):
            read_export(tmp_path / "export")
