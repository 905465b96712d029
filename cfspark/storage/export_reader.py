"""Reading one whole release from a local Parquet export, without Spark. `export` describes the write protocol."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cfspark.errors import InputError
from cfspark.schemas import FORMAT_VERSION

MANIFEST_NAME = "manifest.json"
STAGING_DIRECTORY = "_cfspark_staging"
DATA_FILE_PREFIX = "part-"


def read_manifest(directory: str | Path, is_fold_in: bool = False) -> dict[str, Any]:
    """Return the manifest of the latest committed export in `directory`, or fold-in result with `is_fold_in`.

    Raises:
        InputError: There is no export, or it is not a Parquet export of a release in a supported format.
    """
    staged_path, installed_path = Path(directory, STAGING_DIRECTORY, MANIFEST_NAME), Path(directory, MANIFEST_NAME)
    # The installed manifest is missing only while the staged one exists, so an export cannot evade all four reads.
    manifest = json.loads(_read_first_existing([staged_path, installed_path] * 2) or "null")
    if manifest is None:
        raise InputError(f"{directory} holds no finished export.")
    if manifest["format"] > FORMAT_VERSION:
        raise InputError(f"{directory} has format version {manifest['format']}. Upgrade cfspark to read it.")
    has_model = bool(manifest.get("model"))
    is_expected = not has_model and "recommendations" in manifest["tables"] if is_fold_in else has_model
    if manifest["file_format"] != "parquet" or not is_expected:
        command = "fold-in" if is_fold_in else "export"
        raise InputError(f"{directory} was not written by `cfspark {command} --format parquet`.")
    return manifest


def read_export(
    directory: str | Path, skipped_tables: Collection[str] = (), is_fold_in: bool = False
) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """Read the manifest and the tables of one release, even while the export is being replaced.

    Args:
        directory: The destination of `cfspark export`.
        skipped_tables: Tables that are not needed.
        is_fold_in: Expect the destination of `cfspark fold-in` instead.

    Raises:
        InputError: As for `read_manifest`, or a file of the export has been deleted or changed.
    """
    while True:
        manifest = read_manifest(directory, is_fold_in)
        names = [name for name in manifest["tables"] if name not in skipped_tables]
        tables = {name: _read_table(Path(directory), name, manifest) for name in names}
        if read_manifest(directory, is_fold_in) != manifest:
            continue
        if incomplete := [name for name, table in tables.items() if table is None]:
            raise InputError(f"Files of {Path(directory, incomplete[0])} are missing or damaged. Export again.")
        return manifest, tables


def _read_table(directory: Path, table: str, manifest: dict[str, Any]) -> pa.Table | None:
    """Returns None if a file is missing or damaged."""
    if "files" in manifest:
        checksums = {file["name"]: file["sha256"] for file in manifest["files"][table]}
    else:  # format 1
        checksums = dict.fromkeys(sorted(path.name for path in (directory / table).glob(f"{DATA_FILE_PREFIX}*")))
    parts = []
    for name, checksum in checksums.items():
        content = _read_first_existing([directory / STAGING_DIRECTORY / table / name, directory / table / name])
        if content is None or (checksum and hashlib.sha256(content).hexdigest() != checksum):
            return None
        parts.append(pq.ParquetFile(pa.BufferReader(content)).read())
    return pa.concat_tables(parts) if parts else None


def _read_first_existing(paths: list[Path]) -> bytes | None:
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            return path.read_bytes()
    return None
