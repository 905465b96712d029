"""Every container and dialect yields the events of the clean file, or an error that names the cause."""

import bz2
import gzip
import json
import random
import uuid
from compression import zstd
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.errors import CfsparkError, InputError
from cfspark.ingest import json_layout, parsing
from cfspark.ingest.listing import list_files
from cfspark.ingest.partitions import TIME_KEY, parse_partition_values
from cfspark.ingest.raw_rows import read_raw_rows
from cfspark.ingest.scan import MALFORMED
from tests.ingest.source_directory import to_epoch, to_json_lines

CLEAN = "user,item,value,time\n17850,café,2,2024-03-01 10:00:00\n007,b/1,1.5,2024-03-02 00:00:00\n"
HEADER, FIRST_LINE, SECOND_LINE = CLEAN.splitlines()
EVENTS = [("007", "b/1", 1.5, 1709337600), ("17850", "café", 2.0, 1709287200)]
RECORDS = [{"user": user, "track": {"id": item}, "value": value, "time": time} for user, item, value, time in EVENTS]
PAIR_COLUMNS = "user", "item"


def add_columns(count):
    names, values = "".join(f"{index:080}," for index in range(count)), "x," * count
    return f"{names}{HEADER}\n{values}{FIRST_LINE}\n{values}{SECOND_LINE}\n"


def test_csv_dialects_match_clean_file(source_directory):
    contents = {
        "semicolons.csv": CLEAN.replace(",", ";"),
        "double colons.dat": CLEAN.replace(",", "::"),
        "tabs and CRLF.tsv": CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 1),
        "carriage returns.csv": CLEAN.replace("\n", "\r"),
        "quotes and CRLF.csv": '"' + CLEAN.replace(",", '","').replace("\n", '"\r\n"')[:-1],
        "byte-order mark.csv": "\ufeff" + CLEAN,
        "other names.txt": CLEAN.replace(HEADER, "Customer ID,SKU,QTY,Timestamp"),
        "padding.csv": CLEAN.replace(",", " , "),
        "blank rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        "title.csv": 'Orders by user\n"March, 2024",,\n\n' + CLEAN,
        "repeated header.csv": f"{CLEAN}{HEADER}\n",
        "quoted newline.csv": f'note,{HEADER}\n"a, ""b""\nc",{FIRST_LINE}\n,{SECOND_LINE}\n',
        "float ids.csv": CLEAN.replace("17850", "17850.0"),
        "decimal ids.csv": CLEAN.replace("17850", "17850.0000000000"),
        "nested/a [1] 100%.csv": CLEAN,
        "orders-10:00.csv": CLEAN,
    }
    assert source_directory.read_by_file(contents) == dict.fromkeys(contents, EVENTS)


def test_csv_with_header_longer_than_first_read(source_directory):
    assert source_directory.read_events({"wide.csv": add_columns(450)}) == EVENTS
    with pytest.raises(InputError, match="limit of 1,048,576 bytes"):
        source_directory.read_events({"wide.csv": add_columns(14_000)})


def test_format_and_compression_are_detected_by_content(source_directory):
    json_lines = to_json_lines(RECORDS).encode()
    contents = {
        "a.CSV.gz": gzip.compress(CLEAN.encode()),
        "b.csv.bz2": bz2.compress(CLEAN.encode()),
        "c.csv.zst": zstd.compress(CLEAN.encode()),
        "uncompressed.csv.gz": CLEAN,
        "0000 part_00": gzip.compress(CLEAN.encode()),
        "0001_part_00": gzip.compress(f"{HEADER}\n{FIRST_LINE}\n".encode()) + gzip.compress(SECOND_LINE.encode()),
        "stream-1": json_lines,
        "stream-2-10:00": gzip.compress(json_lines),
        "bucket-00000": pa.Table.from_pylist(RECORDS),
    }
    assert source_directory.read_by_file(contents) == dict.fromkeys(contents, EVENTS)


def test_sidecar_files_are_skipped(source_directory, caplog):
    sidecars = {
        "manifest": json.dumps({"entries": [{"url": "part-0"}] * 2000}, indent=2),
        "manifest-files.json": to_json_lines([{"key": "part-0"}, {"key": "part-1"}]),
        "job.json": json.dumps({"rows": 2}),
        "query-manifest.csv": "bucket/part-0\nbucket/part-1\n",
        "checksums.txt": "0123abcd  part-0\n",
    }
    non_data = {"README.md": "Orders", "_SUCCESS": "", "query.csv.metadata": b"\x00\x01", "~$orders.xlsx": "lock"}
    data = {"shipping_manifest.csv": CLEAN}
    assert source_directory.read_by_file(sidecars | non_data | data) == dict.fromkeys(data, EVENTS)
    assert all(name in caplog.text for name in sidecars)


def test_path_may_be_a_glob_a_directory_or_a_file(source_directory):
    source_directory.write_files({"a [1].csv": CLEAN, "more/b.txt": CLEAN, "more/b.txt.gz": gzip.compress(b"x")})
    for path, expected_name in {"*/b.*": "more/b.txt", "more": "more/b.txt", "a [1].csv": "a [1].csv"}.items():
        files = list_files(source_directory.spark, Source(path=str(source_directory.path / path)))
        assert [file.path for file in files] == [f"file:{source_directory.path / expected_name}"]


def test_spreadsheet_is_ignored_beside_its_csv_export(source_directory):
    source_directory.write_files({"orders.xlsx": b"PK\x03\x04", "orders.csv": CLEAN})
    files = list_files(source_directory.spark, Source(path=str(source_directory.path)))
    assert [file.path for file in files] == [f"file:{source_directory.path}/orders.csv"]


@pytest.mark.parametrize(
    ("contents", "settings", "message"),
    [
        ({"a.csv": CLEAN, "b.xlsx": b"PK\x03\x04"}, {}, "b.xlsx. Save a spreadsheet as CSV"),
        ({"b.zip": b"PK\x03\x04"}, {"path": "b.zip"}, "extract an archive"),
        ({"b.csv": b"PK\x03\x04"}, {}, "a zip archive or a spreadsheet"),
        ({"b.parquet": CLEAN}, {}, "b.parquet as parquet"),
        ({"summary.csv.gz": gzip.compress(CLEAN.encode())[:-12]}, {}, "Cannot decompress"),
        ({"b.csv": CLEAN}, {"encoding": "latin-99"}, "encoding = 'latin-99'"),
        ({"b.csv": CLEAN}, {"format": "delta"}, "not a Delta table"),
        ({"10:00.csv": CLEAN}, {"path": "*.csv"}, "10:00.csv.*colon"),
        ({}, {"table": "absent_table"}, "absent_table.*spark.sql.catalogImplementation"),
    ],
)
def test_unreadable_input_raises_input_error(source_directory, contents, settings, message):
    with pytest.raises(InputError, match=message):
        source_directory.parse_source(contents, **settings)


@pytest.mark.parametrize(
    ("content", "setting", "value"),
    [
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "decimal_comma", True),
        (CLEAN.replace("2024-03-01", "01/03/2024").replace("2024-03-02", "02/03/2024"), "time_format", "d/M/y H:m:s"),
        (CLEAN.encode("cp1252"), "encoding", "windows-1252"),
        (to_json_lines(RECORDS).replace("\\u00e9", "é").encode("cp1252"), "encoding", "windows-1252"),
        (f"{FIRST_LINE}\n{SECOND_LINE}".replace(",", "::"), "columns", HEADER.split(",")),
        (f'{HEADER},note\n{FIRST_LINE},"5 inch\n{SECOND_LINE},\n,,,,\n', "quote", ""),
    ],
    ids=lambda argument: argument if isinstance(argument, str) and argument.isidentifier() else "",
)
def test_error_names_the_setting_that_fixes_the_file(source_directory, content, setting, value):
    with pytest.raises(InputError, match=rf"[Ss]et (sources\.|`){setting}\b"):
        source_directory.validate_rejects({"events.csv": content})
    assert source_directory.read_events({}, **{setting: value}) == EVENTS


@pytest.mark.parametrize(("encoding", "python_codec"), [("utf-16", "utf-16"), ("x-MacRoman", "mac_roman")])
def test_encoding_applies_to_csv_and_json(source_directory, encoding, python_codec):
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    contents = {"a.csv": CLEAN.encode(python_codec), "b.jsonl": lines.encode(python_codec)}
    assert source_directory.read_by_file(contents, encoding=encoding) == dict.fromkeys(contents, EVENTS)


def test_json_layouts_match_clean_file(source_directory):
    first, second = map(json.dumps, RECORDS)
    clean_lines = {"clean/a.json": f"\ufeff{first}\r\n\r\n{second}\r\nnot JSON"}
    assert source_directory.read_events(clean_lines) == [*EVENTS, MALFORMED]
    (source_directory.path / "clean/a.json").unlink()
    contents = {
        "lines.json": f"\ufeff{first}\r\n\r\n{second}\r\n",
        "array.json": json.dumps(RECORDS, indent=1),
        "one-line array.json": json.dumps(RECORDS),
        "arrays.json": f"[{first}]\n[{second}]",
        "concatenated.json": first + second,
        "spaces.json": f"{first} {second}\n",
        "commas.json": f"{first},{second},\n",
        "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS) + "\n",
        "float ids.json": f"{first}\n{second}".replace('"17850"', "17850.0"),
    }
    assert source_directory.read_by_file(contents | {"empty.json": "[]"}) == dict.fromkeys(contents, EVENTS)


def test_random_concatenated_json_keeps_every_record(source_directory):
    generator = random.Random(1)
    fragments = ["}{", '}{"', '}{"u', "] [", "}\n{", '"', "\\", "} {", "a"]
    contents, expected = {}, {}
    for name, indent, gaps in ("a", None, [""]), ("b", 2, ["", "\n"]), ("c", None, ["\n", "", " "]):
        records = []
        for index in range(800):
            item = "i" + "".join(generator.choices(fragments, k=3)) + generator.choice(["}{", "x"])
            fields = [("user", f"u{index}"), ("item", item), ("context", {"tags": [{"k": 1}, {"k": 2}]})]
            records.append(dict(generator.sample(fields, 3)))
        contents[name] = "".join(json.dumps(record, indent=indent) + generator.choice(gaps) for record in records)
        expected[name] = sorted((record["user"], record["item"]) for record in records)
    assert source_directory.read_by_file(contents, expressions=PAIR_COLUMNS) == expected


def test_invalid_json_records_are_counted(source_directory):
    lines = [
        '{"user": 12345678.0, "item": "a"}',
        '{"user": 12345678901234567890.0, "item": "a"}',
        '{"user": "u", "item": "a"}{"user": "u", "it',
        '{"user": "u", "item": "b"} trailing text',
        "not JSON",
    ]
    expected = [("12345678", "a"), ("u", "a"), parsing.ROUNDED_ID, MALFORMED, MALFORMED, MALFORMED]
    assert source_directory.read_events({"a.json": "\n".join(lines)}, expressions=PAIR_COLUMNS) == expected


def test_large_json_array_is_streamed(source_directory, monkeypatch):
    monkeypatch.setattr(json_layout, "MAX_BUFFERED_ARRAY_BYTES", 10)
    assert source_directory.read_events({"a.json": json.dumps(RECORDS, indent=1)}) == EVENTS
    with pytest.raises(InputError, match="no valid object"):
        source_directory.read_events({"a.json": json.dumps(RECORDS, indent=1)[:-9]})


def test_parquet_timestamp_units_agree_in_a_local_timezone(source_directory):
    source_directory.spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    contents, expected = {}, {}
    for unit in "us", "ns":
        for timezone, utc_hour in (None, 15), ("UTC", 10):
            times = pa.array([datetime(2024, 3, 1, 10, tzinfo=UTC)], pa.timestamp(unit, timezone))
            contents[f"{unit}-{timezone}.parquet"] = pa.table({"user": [1], "item": [2], "time": times})
            expected[f"{unit}-{timezone}.parquet"] = [(1, 2, 1.0, to_epoch(2024, 3, 1, utc_hour))]
    assert source_directory.read_by_file(contents, id_types=None) == expected


def test_parquet_id_types(source_directory):
    user = uuid.UUID(int=2**127 + 255)
    decimals = pa.array([Decimal(13), Decimal(0)], pa.decimal128(38, 10))
    unused_columns = {"clock": pa.array([1, 2], pa.time32("s")), "map": pa.array([{1: 2}] * 2, pa.map_("int8", "int8"))}
    table = pa.table(unused_columns | {"user": pa.array([user.bytes] * 2, pa.uuid()), "item": decimals})
    expected = [(str(user), 0), (str(user), 13)]
    assert (
        source_directory.read_events({"a/0.parquet": table}, expressions=PAIR_COLUMNS, path="a", id_types=None)
        == expected
    )

    table = pa.table({"user": [2**62 + 1, 3], "item": [5.0, 2.0**60]})
    expected = [(2**62 + 1, 5), parsing.ROUNDED_ID]
    assert (
        source_directory.read_events({"b/0.parquet": table}, expressions=PAIR_COLUMNS, path="b", id_types=None)
        == expected
    )

    table = pa.table({"user": pa.array([2**64 - 1], pa.uint64()), "item": pa.array([2**32 - 1], pa.uint32())})
    expected = [(str(2**64 - 1), 2**32 - 1)]
    assert (
        source_directory.read_events({"c/0.parquet": table}, expressions=PAIR_COLUMNS, path="c", id_types=None)
        == expected
    )

    id_types = {"user": T.StringType(), "item": T.IntegerType()}
    assert source_directory.read_events({}, path="c", id_types=id_types) == [parsing.ID_TYPE_MISMATCH]


def test_directory_keys_are_columns_unless_the_file_has_its_own(source_directory):
    contents = {
        "dt=2024-03-10/a.csv": "user,item\nu,i",
        "year=2024/month=3/day=11/hour=09/type=Add%20To Cart/a.json": '{"user": "u", "item": "i"}',
        "date=2024-03-12/a.parquet": pa.table({"user": ["u"], "item": ["i"], "date": [datetime(2024, 3, 1, 8)]}),
        "client_id=7/sku=a%2Fb/a.csv": "user,ts\nu,2024-03-13",
    }
    expected = [
        ("u", "i", "event", to_epoch(2024, 3, 10)),
        ("u", "i", "add to cart", to_epoch(2024, 3, 11, 9)),
        ("u", "i", "event", to_epoch(2024, 3, 1, 8)),
        ("u", "a/b", "event", to_epoch(2024, 3, 13)),
    ]
    actual = source_directory.read_by_file(contents, expressions=("user", "item", "type", "unix_seconds(time)"))
    assert actual == {name: [event] for name, event in zip(contents, expected, strict=True)}


@pytest.mark.parametrize(
    ("directories", "expected_time"),
    [
        ("ds=20240310", "2024-03-10"),
        ("dt=2024-03-10-07", "2024-03-10 07:00"),
        ("dt=2024-03-10/hr=7", "2024-03-10 7:00"),
        ("dt=2024-03-10 10%3A30%3A00", "2024-03-10 10:30:00"),
        ("Year=2024/Month=03", "2024-03-1"),
        ("dt=latest", None),
        ("day=3", None),
        ("dt=__HIVE_DEFAULT_PARTITION__", None),
    ],
)
def test_time_from_directory_names(directories, expected_time):
    assert parse_partition_values(f"file:/data/{directories}/a=1.csv").get(TIME_KEY) == expected_time


def test_delta_source_is_read_through_delta(source_directory):
    spark, location = source_directory.spark, source_directory.path / "delta 100%"
    types = ["a b", "10:00", "é%+"]
    values = ", ".join(f"({index}, {index % 2}, '{types[index % 3]}')" for index in range(6))
    rows = spark.sql(f"SELECT * FROM VALUES {values} AS t(`user id`, item, type)").coalesce(1)
    properties = {"delta.columnMapping.mode": "name", "delta.enableDeletionVectors": "true"}
    rows.write.format("delta").options(**properties).partitionBy("type").save(str(location / "mapped"))
    rows.toDF("user", "item", "type").write.format("delta").partitionBy("type").save(str(location / "plain"))
    expected = [(index, types[index % 3]) for index in range(6)]
    arguments = {"expressions": ("user", "type"), "id_types": None}
    assert sorted(source_directory.read_events({}, path=location / "plain", **arguments)) == expected

    # Column mapping also randomises the file prefixes.
    source = Source(path=str(location / "mapped"))
    old_files = list_files(spark, source)
    spark.sql(f"DELETE FROM delta.`{location / 'mapped'}` WHERE `user id` = 4")
    [changed_file] = set(list_files(spark, source)) - set(old_files)
    assert [file.version for file in old_files] == [""] * 3
    [raw] = read_raw_rows(spark, source, [changed_file])
    assert raw.rows.select("user", "type", "file").collect() == [(1, "10:00", changed_file.name)]
    with pytest.raises(CfsparkError, match="concurrent write"):
        read_raw_rows(spark, source, old_files)


def test_catalog_table(source_directory):
    source_directory.spark.createDataFrame(EVENTS, HEADER.split(",")).createOrReplaceTempView("events_view")
    assert source_directory.read_by_file({}, table="events_view") == {"events_view": EVENTS}
