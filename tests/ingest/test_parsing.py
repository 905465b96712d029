"""Record shapes, values and reject reasons."""

import json
from itertools import product

import pyarrow as pa
import pytest

from cfspark.config import Source
from cfspark.data.feedback import LOW_RATING
from cfspark.errors import InputError
from cfspark.ingest import events, parsing
from cfspark.ingest.column_detection import resolve_columns
from cfspark.ingest.profiling import estimate_rating_scale
from cfspark.ingest.raw_rows import NO_PRODUCTS
from cfspark.ingest.scan import MALFORMED, OPEN_QUOTE
from tests.ingest.source_directory import to_epoch, to_json_lines


def test_each_invalid_row_has_its_reason(source_directory):
    reasons = {
        ",a,1,2024-03-01": "no user",
        "NULL,a,1,2024-03-01": "no user",
        "None,a,1,2024-03-01": "no user",
        "undefined,a,1,2024-03-01": "no user",
        "u,,1,2024-03-01": "no item",
        "u,a,,2024-03-01": "no value",
        "u,a,NaN,2024-03-01": "bad value",
        "u,a,1,": "no time",
        "u,a,1,soon": "bad time",
        "u,a,1,10:00": "bad time",
        "u,a,1,202413011200": "bad time",
        "u,a,1,0": "impossible time",
        "u,a,1,2091-01-01": "impossible time",
        "u,a,1,5,2024-03-01": MALFORMED,
        "1.23457E+11,a,1,2024-03-01": parsing.ROUNDED_ID,
        "u" * 1001 + ",a,1,2024-03-01": "id too long",
        'u,a,"1,234",2024-03-01': parsing.COMMA_IN_VALUE,
    }
    contents = {f"{index}.csv": f"user,item,value,time\n{line}" for index, line in enumerate(reasons)}
    expected = {f"{index}.csv": [reason] for index, reason in enumerate(reasons.values())}
    assert source_directory.read_by_file(contents) == expected


def test_number_formats_padding_and_custom_null_values(source_directory):
    contents = {"a.csv": "user,item,qty\nu,NA,-2\nu,NA,(2)\nu,NA,2-\nu,NA,\u22122\nguest,NA,1"}
    contents["b.csv"] = 'user,item,qty\n\u00a0u,"NA\t","(1,234,567)"\n" u",NA,"1,234.5"\nu,NA,"1,23,4.5"'
    assert source_directory.read_by_file(contents, expressions=("user", "item", "value"), null_values=["guest"]) == {
        "a.csv": [("u", "NA", -2.0)] * 4 + ["no user"],
        "b.csv": [("u", "NA", -1234567.0), ("u", "NA", 1234.5), "bad value"],
    }


def test_nested_arrays_yield_a_row_per_element(source_directory):
    def build_order(event_id, *shipments):
        lines = [{"products": [{"sku": sku, "quantity": 2, "type": "food"} for sku in skus]} for skus in shipments]
        return {"event_id": event_id, "user_id": "u", "event_name": "buy", "value": 99, "order": {"shipments": lines}}

    records = [build_order("e1", ["a", "a"], ["b"]), build_order("e2"), build_order("e3", [], [None])]
    contents = {"a.json": to_json_lines(records), "b.parquet": pa.Table.from_pylist(records)}
    kept = [("a", 2.0, "buy", "e1#0.0"), ("a", 2.0, "buy", "e1#0.1"), ("b", 2.0, "buy", "e1#1.0")]
    actual = source_directory.read_by_file(contents, expressions=("item", "value", "type", "event_id"))
    assert actual == dict.fromkeys(contents, [*kept, "no item", NO_PRODUCTS, NO_PRODUCTS])


def test_array_of_ids_inside_an_envelope(source_directory):
    document = {"data": [{"user": "u", "items": ["a", "b"], "prices": [1, 2]}]}
    contents = {"a.json": json.dumps(document, indent=1)}
    assert source_directory.read_events(contents, expressions=("user", "item")) == [("u", "a"), ("u", "b")]
    with pytest.raises(InputError, match="'data.prices' holds array<string>"):
        source_directory.read_events({}, value="data.prices")


@pytest.mark.parametrize("item", [None, "items.sku"])
def test_field_that_is_an_array_in_only_some_records_raises(source_directory, item):
    records = [{"user": "u", "items": [{"sku": "a"}]}, {"user": "u", "items": {"sku": "b"}}]
    with pytest.raises(InputError, match="'items' is an array or an object in some records"):
        source_directory.parse_source({"a.json": to_json_lines(records)}, item=item)


def test_distinct_id_tuples_never_collide(source_directory):
    parts = ["a", "a | a", "a |", "| a", "a\\", "\\| a", "|"]
    tuples = [*product(parts, parts), ("a", None)]
    table = pa.table({"user": ["u"] * len(tuples), "x": [x for x, _ in tuples], "y": [y for _, y in tuples]})
    *ids, reason = source_directory.read_events({"a.parquet": table}, expressions=("item",), item="x,y")
    assert len(set(ids)) == len(parts) ** 2
    assert ("a | a",) in ids
    assert reason == "no item"


def test_basket_supplies_user_and_time_to_its_lines(source_directory):
    lines = ["1,,,b", "1,u,2024-03-01,a", "2,,2024-03-02,a", "3,v,2024-03-03,a", "3,w,,b", "3,,,c", ",x,,a", ",,,b"]
    contents = {"a.csv": "\n".join(["order,user,time,sku", *lines]), "b.csv": "order,user,time,sku\n1,,,c"}
    first_time, third_time = to_epoch(2024, 3, 1), to_epoch(2024, 3, 3)
    kept = [("1", "u", "a", first_time), ("1", "u", "b", first_time)]
    kept += [("3", "v", "a", third_time), ("3", "w", "b", third_time)]
    columns = "basket", "user", "item", "unix_seconds(time)"
    actual = source_directory.read_by_file(contents, expressions=columns, basket="order")
    assert actual == {"a.csv": [*kept, "no time", "no user", "no user", "no user"], "b.csv": ["no user"]}


def test_type_that_never_has_a_value_counts_one(source_directory):
    header, columns = "user,item,type,quantity\n", ("type", "value")
    # The only purchase with a quantity is beyond the sample.
    first_file = header + "u,a,View,\nv,a,purchase,\n" + "u,a,click,\\N\n" * 4000 + "u,a,purchase,3\n"
    actual = source_directory.read_events({"1/a.csv": first_file}, expressions=columns, path="1")
    assert actual == [("click", 1.0)] * 4000 + [("purchase", 3.0), ("view", 1.0), "no value"]
    second_file = {"2/a.csv": header + "u,a,view,\nu,a,purchase,\n"}
    arguments = {"expressions": columns, "path": "2"}
    assert source_directory.read_events(second_file, **arguments) == [("view", 1.0), "no value"]
    assert source_directory.read_events({}, values_are_ratings=True, **arguments) == ["no value"] * 2


def test_field_absent_from_one_delivery_is_null(source_directory):
    settings = {"item": "items.sku", "value": "items.n", "type": "action", "event_id": "key"}
    complete = {"user": "u", "action": "buy", "key": "k", "items": [{"sku": "a", "n": 2}]}
    deliveries = [complete, {"user": "u", "items": [{"sku": "b"}]}, {"user": "u", "action": "view", "items": []}]
    source_directory.write_files({f"{index}/a.json": json.dumps(record) for index, record in enumerate(deliveries)})
    source_directory.parse_source({}, path="0", **settings)
    columns = "item", "value", "type", "event_id"
    assert source_directory.read_events({}, expressions=columns, path="1", **settings) == [("b", 1.0, "event", None)]
    assert source_directory.read_events({}, path="2", **settings) == [NO_PRODUCTS]
    with pytest.raises(InputError, match="Did you mean 'action'"):
        source_directory.parse_source({}, path="0", **settings | {"type": "acton"})


def test_low_ratings_are_negative_feedback_on_the_remembered_scale(source_directory):
    def write_ratings(name, ratings):
        return {name: "user,item,Rating\n" + "".join(f"u,a,{rating}\n" for rating in ratings)}

    arguments = {"expressions": ("value", "type")}
    actual = source_directory.read_events(write_ratings("1.csv", [6, 1, 9, 5]), **arguments)
    assert actual == [(1.0, LOW_RATING), (5.0, LOW_RATING), (6.0, "event"), (9.0, "event")]
    assert source_directory.read_events(write_ratings("2.csv", [4]), path="2.csv", **arguments) == [(4.0, LOW_RATING)]
    assert source_directory.read_events({}, path="2.csv", values_are_ratings=True, **arguments) == [(4.0, "event")]


@pytest.mark.parametrize(
    ("histogram", "expected_scale"),
    [
        ({1: 50, 3: 200, 5: 300}, (1, 5)),
        ({4: 500, 5: 500}, (1, 5)),
        ({1: 500, 5: 500, 99: 1}, (1, 5)),
        ({0.5: 50, 5: 100}, (0.5, 5)),
        ({1: 3, 4: 2}, (1, 5)),
        ({1: 100, 7: 100}, (1, 7)),
        ({1: 1000}, (0, 1)),
        ({-1: 100, 1: 100}, (-1, 1)),
        ({20: 100, 95: 200}, (1, 100)),
        ({1: 900, 2: 80, 40: 20}, None),
        ({1: 10, 5000: 10}, None),
        ({}, None),
    ],
)
def test_estimate_rating_scale(histogram, expected_scale):
    assert estimate_rating_scale(histogram) == expected_scale


def test_row_key_is_refused_as_item_id(source_directory):
    lines = "".join(f"u{index % 7},{index},p{index % 5}\n" for index in range(60))
    with pytest.raises(InputError, match="'item_id' cannot be the item id, because no id occurs twice"):
        source_directory.parse_source({"a.csv": "user,item_id,product_code\n" + lines}, id_types=None)
    _, rows = source_directory.parse_source({"b.csv": "user,item\nother,3"}, id_types=None)
    assert rows.count() == 61
    with pytest.raises(InputError, match="'item' cannot be the item id, because its type is boolean"):
        source_directory.parse_source({"c.parquet": pa.table({"user": [1], "item": [True]})}, id_types=None)


@pytest.mark.parametrize(
    ("names", "settings", "expected_mapping"),
    [
        (["User ID", "track", "track_id", "event_name"], {}, {"user": ("User ID",), "item": ("track_id",)}),
        (["user", "a,b", "a", "b"], {"item": "a,b"}, {"user": ("user",), "item": ("a,b",)}),
        (["shop", "no", "sku"], {"user": ["Shop", "no"]}, {"user": ("shop", "no"), "item": ("sku",)}),
        (
            ["user_pseudo_id", "event_date", "event_timestamp", "device.type", "items.item_id", "items.quantity"],
            {},
            {
                "user": ("user_pseudo_id",),
                "item": ("items.item_id",),
                "value": ("items.quantity",),
                "time": ("event_timestamp",),
            },
        ),
    ],
)
def test_resolve_columns(names, settings, expected_mapping):
    assert resolve_columns(Source(path="/data", **settings), names, [], "a.csv").mapping == expected_mapping


@pytest.mark.parametrize(
    ("header", "settings", "message"),
    [
        ("user_id,customer_id,item", {}, "'user_id' or 'customer_id'. Choose with --user"),
        ("CustomerID,item", {"user": "CustomrID"}, "Did you mean 'CustomerID'"),
        ("user,item", {"item": "user"}, "no column among 'user', 'item' has a recognised name for the user"),
        ("user,item", {"time": "day"}, "there is no column 'day'"),
    ],
)
def test_missing_or_ambiguous_column_raises(source_directory, header, settings, message):
    with pytest.raises(InputError, match=message):
        source_directory.parse_source({"events.csv": f"{header}\n1,2"}, **settings)


@pytest.mark.parametrize(
    ("counts_by_reason", "expected_reason"),
    [
        ({OPEN_QUOTE: 1}, OPEN_QUOTE),
        ({parsing.BAD_ENCODING: 2}, None),
        ({parsing.BAD_ENCODING: 3}, parsing.BAD_ENCODING),
        ({"no user": 950}, None),
        ({"no user": 951}, "no user"),
        ({NO_PRODUCTS: 999}, None),
        ({NO_PRODUCTS: 900, "no user": 100}, "no user"),
        ({parsing.ERASED: 1000}, None),
        ({"bad time": 300, "no item": 200}, None),
        ({"bad time": 300, "no item": 201}, "bad time"),
    ],
)
def test_find_format_error_in_1000_rows(counts_by_reason, expected_reason):
    assert events.find_format_error(1000, counts_by_reason, 0.5) == expected_reason
