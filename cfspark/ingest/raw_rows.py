"""Files to rows whose columns are named by role, with the values as stored."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Source, Table
from cfspark.errors import InputError
from cfspark.ingest.column_detection import ID_ROLES, ColumnMapping, Resolution, get_configured_columns, resolve_columns
from cfspark.ingest.containers import FileGroup
from cfspark.ingest.csv_layout import CsvLayout
from cfspark.ingest.formats import group_files
from cfspark.ingest.ids import format_id, join_id_parts
from cfspark.ingest.json_layout import JsonLayout
from cfspark.ingest.listing import FileInfo
from cfspark.ingest.partitions import build_partition_array, parse_partition_values
from cfspark.ingest.scan import ELEMENT, ERROR_COLUMN, FILE_COLUMN, Converter, Field, FieldPath, Layout, Scan

log = logging.getLogger(__name__)

NO_PRODUCTS = "no products"
MULTI_VALUED_ROLES = "attribute_", "group", "markets"
SAMPLE_ROW_COUNT = 5000

type Sample = Mapping[str, Sequence[str | None]]


@dataclass(frozen=True)
class RawRows:
    """The rows of files that share a layout.

    Attributes:
        rows: A column for each role in `mapping` and for each id role, `file`, and `parse_error`. If `event_id` applies
            to several rows of a record, `element_index` distinguishes them.
        mapping: The input columns of each role.
        column_names: The names of all input columns.
        head_sample: Each role's values in the records that layout detection read, if it read any.
    """

    rows: DataFrame
    mapping: ColumnMapping
    column_names: Sequence[str]
    head_sample: Sample | None

    @cached_property
    def types(self) -> dict[str, T.DataType]:
        return {field.name: field.dataType for field in self.rows.schema}

    @cached_property
    def sample(self) -> Sample:
        """Each role's values, as text, in a bounded number of rows."""
        return self.head_sample or self.read_sample()

    def read_sample(self) -> Sample:
        """Return each role's values, as text, in the first SAMPLE_ROW_COUNT well-formed rows. Runs a Spark job."""
        rows = self.rows.where(F.col("parse_error").isNull())
        texts = rows.select(*(F.left(F.col(role).cast("string"), F.lit(200)) for role in self.mapping))
        records = texts.limit(SAMPLE_ROW_COUNT).collect()
        return {role: [record[index] for record in records] for index, role in enumerate(self.mapping)}


def read_raw_rows(
    spark: SparkSession,
    table: Table,
    files: Sequence[FileInfo],
    known_columns: Mapping[str, str] | None = None,
    use_fallback: bool = False,
) -> list[RawRows]:
    """Read `files` and select the column of each role.

    Args:
        spark: The session.
        table: The settings.
        files: The files to read.
        known_columns: The result of `list_known_columns` for earlier deliveries. A JSON or Parquet file may lack a
            column that those, or other members of `files`, have.
        use_fallback: Whether to recognise the fallback column names for every role.

    Returns:
        One entry for each group of files that share a layout.

    Raises:
        InputError: If a file cannot be read, or a column is missing, ambiguous or not of an atomic type.
    """
    results, errors = [], list[tuple[str, str]]()
    for layout, group in group_files(spark, table, files):
        scan, path = layout.scan_files(spark, table, group), group.files[0].path
        partition_keys = [] if layout.is_table else list(parse_partition_values(path))
        array_names = {name for name, field in scan.fields.items() if ELEMENT in field.path}
        resolution = resolve_columns(table, list(scan.fields), partition_keys, path, array_names, use_fallback)
        has_id = any(role in resolution.mapping for role in ID_ROLES)
        if resolution.errors and not (layout.allows_absent_fields and has_id):
            raise InputError(next(iter(resolution.errors.values())))
        errors += resolution.errors.items()
        if isinstance(layout, JsonLayout):
            _validate_json_shapes(scan, table, resolution, path)
        scan = _add_file_columns(scan, layout, group, resolution.mapping)
        rows = _select_roles(scan, table, resolution.mapping, path)
        head_sample = _select_head_sample(scan, resolution.mapping)
        results.append(RawRows(rows, resolution.mapping, list(scan.fields), head_sample))
    known_columns = {**(known_columns or {}), **list_known_columns(table, results)}
    for role, message in errors:
        if known_columns.get(f"{role}_column") != str(get_configured_columns(table)[role]):
            raise InputError(message)
        log.warning("Reading the %s as null. %s", role, message)
    return results


def list_known_columns(table: Table, raw_rows: Sequence[RawRows]) -> dict[str, str]:
    """Return the setting of each role that some of `raw_rows` has, under the key `ROLE_column`."""
    settings = get_configured_columns(table)
    return {f"{role}_column": str(settings[role]) for raw in raw_rows for role in raw.mapping}


def format_mapping(mapping: ColumnMapping) -> str:
    """Return text such as `user = customer_id, item = artist + track`."""
    return ", ".join(f"{role} = {' + '.join(names)}" for role, names in mapping.items())


def _validate_json_shapes(scan: Scan, table: Table, resolution: Resolution, path: str) -> None:
    """Spark reads a field as JSON text if it is an array or an object in only some of the records."""
    settings = get_configured_columns(table)
    names = [name for role in ID_ROLES for name in resolution.mapping.get(role, ())]
    for role in resolution.errors:
        if settings[role]:
            names += [name for name in scan.fields if f"{name}." in str(settings[role])]
    fields = {name: field for name, field in scan.fields.items() if name in names and ELEMENT not in field.path}
    if not fields:
        return
    is_nested = [F.when(_extract_field(field, {}).rlike(r'^(\{"|\[[{"])'), name) for name, field in fields.items()]
    if row := scan.rows.select(F.coalesce(*is_nested).alias("name")).limit(SAMPLE_ROW_COUNT).dropna().first():
        raise InputError(f"{path}: the field {row[0]!r} is an array or an object in some records, but not in all.")


def _add_file_columns(scan: Scan, layout: Layout, group: FileGroup, mapping: ColumnMapping) -> Scan:
    """Add the directory keys that `mapping` uses, and replace aliases in FILE_COLUMN with the files' names."""
    keys = sorted({name for names in mapping.values() for name in names} - set(scan.fields))
    names = [file.name for file in group.files]
    if not keys and names == group.scan_names:
        return scan
    partition_values = [parse_partition_values(file.path) for file in group.files]
    columns, fields = {FILE_COLUMN: group.scan_names, "_cfspark_name": names}, dict(scan.fields)
    for index, key in enumerate(keys):
        values = [file_values[key] for file_values in partition_values]
        columns[f"_cfspark_key_{index}"] = build_partition_array(values, not isinstance(layout, CsvLayout))
        fields[key] = Field((f"_cfspark_key_{index}",))
    file_table = scan.rows.sparkSession.createDataFrame(pa.table(columns))
    rows = scan.rows.join(F.broadcast(file_table), FILE_COLUMN, "left").withColumn(FILE_COLUMN, F.col("_cfspark_name"))
    return Scan(rows, fields, scan.sample)


def _select_head_sample(scan: Scan, mapping: ColumnMapping) -> Sample | None:
    if scan.sample is None or any(len(names) > 1 or names[0] not in scan.sample for names in mapping.values()):
        return None
    return {role: scan.sample[names[0]] for role, names in mapping.items()}


def _select_roles(scan: Scan, table: Table, mapping: ColumnMapping, path: str) -> DataFrame:
    """Explode the arrays that contain the ids, and select a column for each role."""
    id_paths = [scan.fields[name].path for role in ID_ROLES for name in mapping.get(role, ())]
    array_paths = _list_array_paths(max(id_paths, key=lambda id_path: id_path.count(ELEMENT)))
    rows, elements = scan.rows, dict[FieldPath, Column]()
    for depth, array_path in enumerate(array_paths):
        array = _extract_field(Field(array_path[:-1]), elements)
        rows = rows.select("*", F.posexplode_outer(array).alias(f"_cfspark_index_{depth}", f"_cfspark_element_{depth}"))
        elements[array_path] = F.col(f"_cfspark_element_{depth}")
    columns: dict[str, Column] = {}
    for role in get_configured_columns(table):
        parts = [_extract_field(scan.fields[name], elements) for name in mapping.get(role, ())]
        columns |= {f"{role}:{index}": part for index, part in enumerate(parts)}
    error = F.col(ERROR_COLUMN)
    indices = [F.col(f"_cfspark_index_{depth}") for depth in range(len(array_paths))]
    if isinstance(table, Source) and "item" not in mapping:
        error = F.coalesce(error, F.lit(NO_PRODUCTS))
    elif indices:
        error = F.coalesce(error, F.when(indices[-1].isNull(), NO_PRODUCTS))
    other_columns = {"file": F.col(FILE_COLUMN), "parse_error": error}
    if "event_id" in mapping and (inner := indices[scan.fields[mapping["event_id"][0]].path.count(ELEMENT) :]):
        other_columns["element_index"] = F.concat_ws(".", *inner)
    rows = rows.select(*(column.alias(name) for name, column in (columns | other_columns).items()))
    return rows.select(*_combine_parts(rows.schema, table, mapping, path), *other_columns)


def _combine_parts(schema: T.StructType, table: Table, mapping: ColumnMapping, path: str) -> list[Column]:
    """Return one column for each role from the columns `ROLE:INDEX` of `schema`."""
    id_roles = [role for role in get_configured_columns(table) if role in ID_ROLES]
    columns = [F.lit(None).cast("string").alias(role) for role in id_roles if role not in mapping]
    for role, names in mapping.items():
        parts = [schema[f"{role}:{index}"] for index in range(len(names))]
        for name, part in zip(names, parts, strict=True):
            if not isinstance(part.dataType, T.AtomicType) and not role.startswith(MULTI_VALUED_ROLES):
                raise InputError(
                    f"{path}: the {role} column {name!r} holds {part.dataType.simpleString()}, not one value for each "
                    "id. A column inside an array must be in the same array as the ids."
                )
        if len(parts) == 1:
            columns.append(F.col(parts[0].name).alias(role))
        else:
            texts = [format_id(F.col(part.name), part.dataType, table.null_values) for part in parts]
            columns.append(join_id_parts(texts).alias(role))
    return columns


def _list_array_paths(path: FieldPath) -> list[FieldPath]:
    return [path[: index + 1] for index, step in enumerate(path) if step is ELEMENT]


def _extract_field(field: Field, elements: Mapping[FieldPath, Column]) -> Column:
    """Return the value of `field`, starting from the innermost of the exploded `elements` on its path."""
    for array_path in reversed(_list_array_paths(field.path)):
        if array_path in elements:
            return _follow_path(elements[array_path], field.path[len(array_path) :], field.convert)
    quoted_name = "`" + str(field.path[0]).replace("`", "``") + "`"
    return _follow_path(F.col(quoted_name), field.path[1:], field.convert)


def _follow_path(column: Column, path: FieldPath, convert: Converter | None) -> Column:
    """A path through arrays yields a flat array of the leaf values."""
    if not path:
        return convert(column) if convert else column
    if path[0] is not ELEMENT:
        return _follow_path(column.getField(path[0]), path[1:], convert)
    values = F.transform(column, lambda element: _follow_path(element, path[1:], convert))
    return F.flatten(F.array_compact(values)) if ELEMENT in path[1:] else values
