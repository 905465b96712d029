"""A directory of input files, parsed as one source."""

import json
from collections import defaultdict
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.ingest import events
from cfspark.ingest.listing import list_files

LATEST_TIME = datetime(2030, 1, 1, tzinfo=UTC)
STRING_IDS = {"user": T.StringType(), "item": T.StringType()}
EVENT_COLUMNS = "user", "item", "value", "unix_seconds(time)"


def to_epoch(*fields):
    return int(datetime(*fields, tzinfo=UTC).timestamp())


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


class SourceDirectory:
    """`detected` carries over between calls, as it does between the loads of a root."""

    def __init__(self, spark, path):
        self.spark, self.path, self.detected = spark, path, {}

    def write_files(self, contents):
        for name, content in contents.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, pa.Table):
                pq.write_table(content, path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)

    def parse_source(self, contents, path="", id_types=STRING_IDS, values_are_ratings=False, **settings):
        """Write `contents`, and return the listed files and their parsed rows. `id_types=None` is a first load."""
        self.write_files(contents)
        source = Source(**settings) if "table" in settings else Source(path=str(self.path / path), **settings)
        files = list_files(self.spark, source)
        request = events.ReadRequest(source, files, self.detected, values_are_ratings)
        timezone = self.spark.conf.get("spark.sql.session.timeZone")
        [parsed] = events.parse_sources(self.spark, [request], id_types, timezone, LATEST_TIME)
        self.detected = parsed.detected
        return files, parsed.rows

    def read_by_file(self, contents, expressions=EVENT_COLUMNS, **arguments):
        """Map each file's relative path to its sorted events, followed by the sorted reasons of its rejected rows."""
        files, rows = self.parse_source(contents, **arguments)
        paths = {file.name: file.path.removeprefix(f"file:{self.path}/") for file in files}
        kept, reasons = defaultdict(list), defaultdict(list)
        for file, reason, *values in rows.selectExpr("file", "reason", *expressions).collect():
            if reason:
                reasons[paths[file]].append(reason)
            else:
                kept[paths[file]].append(tuple(values))
        return {path: sorted(kept[path]) + sorted(reasons[path]) for path in {*kept, *reasons}}

    def read_events(self, contents, **arguments):
        """Return the results of `read_by_file`, concatenated in path order."""
        return [entry for _, entries in sorted(self.read_by_file(contents, **arguments).items()) for entry in entries]

    def validate_rejects(self, contents, **settings):
        """Validate the rejected rows as a load does."""
        _, rows = self.parse_source(contents, **settings)
        counts = dict(rows.groupBy("reason").count().collect())
        read_count = sum(counts.values())
        counts.pop(None, None)
        events.validate_rejects(events.select_rejects(rows), read_count, counts, Source(path=str(self.path)))
