"""`SparkRowIndex` agrees with the in-memory `RowIndex` that the ledger's logic is tested on."""

import random

from cfspark.ingest.overlap import Comparison
from cfspark.ingest.row_index import SparkRowIndex, compute_segment_stats, read_row_hashes
from cfspark.schemas.ledger import Segment, SegmentStats
from tests.ingest.memory_source import MemoryRowIndex, Row


def to_event_frame(spark, rows_by_segment):
    values = [(*key, *row) for key, rows in rows_by_segment.items() for row in rows]
    rows = ", ".join(str(value).replace("None", "NULL") for value in values)
    return spark.sql(
        "SELECT CAST(load AS long) load, file, user, item, CAST(value AS double) value, timestamp_micros(time) time, "
        f"'play' type, CAST(NULL AS string) event_id FROM VALUES {rows} AS t(load, file, user, item, value, time)"
    )


def test_queries_match_the_in_memory_index(spark):
    generator = random.Random(0)
    rows_by_segment = {
        (load_id, file): [
            Row(
                *generator.choices("abc", k=2),
                generator.choice([1.0, 2.0]),
                generator.randint(1, 5) if file != "z" else None,
            )
            for _ in range(40)
        ]
        for load_id in (1, 2)
        for file in "xyz"
    }
    segments = [Segment(load_id=load_id, file=file) for load_id, file in rows_by_segment]
    segments[0] = segments[0].copy_with(excluded_spans=((2, 3),))
    comparisons = [
        Comparison(segments[3:5], [segments[:1], segments[1:2]]),
        Comparison(segments[3:], [segments[:3]]),
        Comparison([], [segments[:1]]),
    ]
    queries = [(segments[:2], None), (segments[:2], (1, 3)), (segments[5:], None), (segments[3:4], (9, 9))]
    actual, expected = SparkRowIndex(to_event_frame(spark, rows_by_segment)), MemoryRowIndex(rows_by_segment)
    assert actual.match_rows(comparisons) == expected.match_rows(comparisons)
    assert actual.count_rows(queries) == expected.count_rows(queries)


def test_stats_ignore_row_order_and_identify_the_last_row(spark):
    rows = [Row("u1", "a", 1.0, 10), Row("u2", "b", 2.0, 30), Row("u3", "c", 1.0, 20)]
    rows_by_segment = {(1, "x"): rows, (1, "reversed"): rows[::-1], (1, "last"): rows[1:2], (1, "other"): rows[:1]}
    frame = to_event_frame(spark, rows_by_segment)
    stats = compute_segment_stats(read_row_hashes(frame))
    # Stored ledgers depend on these values.
    assert (
        stats[1, "x"]
        == stats[1, "reversed"]
        == SegmentStats(
            row_count=3, checksum="3:74737bd7:-91838851", last_row_hash=5283757753501766894, time_span=(10, 30)
        )
    )
    segments = [Segment(load_id=1, file=file) for file in ("last", "other")]
    last_row_hash = stats[1, "x"].last_row_hash
    assert SparkRowIndex(frame, [read_row_hashes(frame)]).find_row_hashes(segments, [last_row_hash]) == {
        last_row_hash: [(1, "last")]
    }
