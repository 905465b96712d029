"""Time formats, and the order of day and month."""

import pyarrow as pa
import pytest

from cfspark.errors import InputError
from cfspark.ingest import parsing
from cfspark.ingest.times import DateOrder, choose_date_order
from tests.ingest.source_directory import to_epoch

MIDNIGHT, MORNING, EVENING = (to_epoch(2024, 3, 25, *clock) for clock in ((0, 0), (9, 30), (21, 30)))
UNAMBIGUOUS_TIMES = {
    "2024-03-25T04:30:00-05:00": MORNING,
    "2024-03-25 09:30:00 UTC": MORNING,
    "2024/3/25": MIDNIGHT,
    "2024.03.25 09:30": MORNING,
    "2024-03-25 9:30 PM": EVENING,
    "25 Mar 2024": MIDNIGHT,
    "25-MAR-24 09:30:00.250": MORNING,
    "25th March 2024 at 9:30pm": EVENING,
    "March 25, 2024, 9:30:00\u202fPM": EVENING,
    "Mon, 25 Mar 2024 09:30:00 GMT": MORNING,
    "25/Mar/2024:10:30:00 +0100": MORNING,
    "03/03/2024": to_epoch(2024, 3, 3),
    "20240325": MIDNIGHT,
    "202403250930": MORNING,
    "20240325093000": MORNING,
    "20240325093000999": MORNING,
    "20240325T093000Z": MORNING,
    **{str(MORNING * 1000**power): MORNING for power in range(4)},
}


def read_times(source_directory, name, texts, **settings):
    """Return the epoch time of each of `texts`, followed by the reject reasons."""
    content = "user|item|time\n" + "".join(f"{index:02}|a|{text}\n" for index, text in enumerate(texts))
    entries = source_directory.read_events({name: content}, path=name, **settings)
    return [entry if isinstance(entry, str) else entry[3] for entry in entries]


def test_unambiguous_time_formats(source_directory):
    actual = read_times(source_directory, "a.csv", UNAMBIGUOUS_TIMES)
    assert actual == list(UNAMBIGUOUS_TIMES.values())
    with pytest.raises(InputError, match="two orders"):
        read_times(source_directory, "b.csv", ["01/04/2024"])


def test_compact_times_in_a_numeric_column(source_directory):
    table = pa.table({"user": [1, 2, 3], "item": [1, 1, 1], "time": [202403250930, 20240325, MORNING * 1000]})
    assert [event[3] for event in source_directory.read_events({"a.parquet": table})] == [MORNING, MIDNIGHT, MORNING]


@pytest.mark.parametrize(
    ("texts", "later_month", "later_day", "other_order"),
    [
        (["25/03/2024 21:30", "25.03.2024 21:30:00", "25-3-2024 21:30"], 4, 1, "03/26/2024"),
        (["3/25/2024 9:30 PM", "3/25/24 21:30", "03-25-2024 09:30:00 pm"], 1, 4, "26/03/2024"),
    ],
)
def test_date_order_is_detected_and_remembered(source_directory, texts, later_month, later_day, other_order):
    assert read_times(source_directory, "a.csv", texts) == [EVENING] * 3
    expected = [to_epoch(2024, later_month, later_day), parsing.UNKNOWN_TIME_FORMAT]
    assert read_times(source_directory, "b.csv", ["01/04/2024", other_order]) == expected


def test_date_order_uses_rows_beyond_the_sample(source_directory):
    actual = read_times(source_directory, "a.csv", ["01/03/2024"] * 6000 + ["25/03/2024"])
    assert set(actual) == {to_epoch(2024, 3, 1), MIDNIGHT}


@pytest.mark.parametrize(
    ("dates", "expected_order"),
    [
        (["01/03/2024", "13/03/2024", "99/99/2024"], DateOrder.DAY_FIRST),
        (["3/1/24", "3/13/24"], DateOrder.MONTH_FIRST),
        (["12.03.24", "13.03.24"], DateOrder.DAY_FIRST),
        (["03/03/2024"], DateOrder.UNKNOWN),
        ([], DateOrder.UNKNOWN),
    ],
)
def test_choose_date_order(dates, expected_order):
    assert choose_date_order(dates, "", "orders", "sources.time_format") == expected_order


@pytest.mark.parametrize(
    ("dates", "example", "message"),
    [
        (["01/03/2024"], "01/03/2024 09:30", '"dd/MM/yyyy HH:mm" .day first. or "MM/dd/yyyy HH:mm"'),
        (["1.3.24"], "1.3.24 9:30:00 AM", '"d.M.yy h:mm:ss a" .day first. or "M.d.yy h:mm:ss a"'),
        (["13/03/2024", "03/14/2024"], "", "'13/03/2024' has the day first, but '03/14/2024' has the month first"),
        (["24/03/01", "24/03/02"], "", '"yy/MM/dd" .year first.'),
    ],
)
def test_ambiguous_date_order_names_both_formats(dates, example, message):
    with pytest.raises(InputError, match=message):
        choose_date_order(dates, example, "orders", "sources.time_format")
