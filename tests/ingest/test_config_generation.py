"""`init` writes a config under which the events are read correctly."""

import tomllib

import pytest

from cfspark.config import Config, Source
from cfspark.ingest.config_generation import generate_config, guess_column_names
from tests.ingest.source_directory import to_epoch, to_json_lines

TIME = to_epoch(2024, 3, 25)
ORDER_LINES = "".join(f"u{index % 2},{index},p\n" for index in range(60))
ANALYTICS_RECORD = {"user_pseudo_id": "u", "event_timestamp": TIME, "items": [{"item_id": "a", "quantity": 2}]}


def generate_settings(source_directory, contents):
    source_directory.write_files(contents)
    config = Config(root="/root", sources=[Source(path=str(source_directory.path))])
    return Config.model_validate(tomllib.loads(generate_config(source_directory.spark, config)))


@pytest.mark.parametrize(
    ("name", "content", "expected_events"),
    [
        ("a.json", to_json_lines([ANALYTICS_RECORD]), {("u", "a", 2.0, TIME)}),
        ("a.dat", f"1::2::3::{TIME}\n", {("1", "2", 3.0, TIME)}),
        ("year=2024/month=03/day=25/a.csv", "user,track,artist\nu,t,a", {("u", "a | t", 1.0, TIME)}),
        (
            "a.csv",
            "Name,Email,Created at,Lineitem quantity,Lineitem sku\n#1,u,25/03/2024,2,a\n#1,,,3,b",
            {("u", "a", 2.0, TIME), ("u", "b", 3.0, TIME)},
        ),
        ("a.csv", f"user,item_id,product_code\n{ORDER_LINES}", {("u0", "p", 1.0, None), ("u1", "p", 1.0, None)}),
    ],
    ids=["array", "no header", "composite id", "basket", "row key"],
)
def test_generated_config_reads_the_layout(source_directory, name, content, expected_events):
    [source] = generate_settings(source_directory, {name: content}).sources
    assert (
        set(source_directory.read_events({}, id_types=None, **source.model_dump(exclude_unset=True))) == expected_events
    )


def test_generated_config_keeps_the_default_weight_of_negative_types(source_directory):
    config = generate_settings(source_directory, {"a.csv": "user,item,action\nu,a,Play\nv,a,Thumbs Down"})
    assert (config.events.kind, config.events.weights) == ("implicit", {"play": 1})


def test_generated_config_recognises_ratings(source_directory):
    assert generate_settings(source_directory, {"a.csv": "user,item,rating\nu,a,1\nv,a,5"}).events.kind == "ratings"


@pytest.mark.parametrize(
    ("records", "expected_names"),
    [
        ([("u1", "i1"), ()], ("user", "item")),
        ([("u", "i", "2024-03-25", "4.5")], ("user", "item", "time", "value")),
        ([("who", "what"), ("u1", "i1")], None),
        ([("who", "what", "n"), ("u1", "i1", "1")], None),
        ([("u", "i", "1", "2")], None),
    ],
)
def test_guess_column_names(records, expected_names):
    assert guess_column_names(records) == expected_names
