"""Item, user and pair files accept the layouts of event files."""

import gzip
import json
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Items, Source
from cfspark.config.sources import Users
from cfspark.errors import InputError
from cfspark.ingest.items import read_items
from cfspark.ingest.listing import list_files
from cfspark.ingest.pairs import read_pairs
from cfspark.ingest.users import read_users
from tests.ingest.source_directory import to_epoch


def collect_items(source_directory, contents, id_type, columns, **settings):
    source_directory.write_files(contents)
    spark, items = source_directory.spark, Items(path=str(source_directory.path), **settings)
    return sorted(map(tuple, read_items(spark, items, list_files(spark, items), id_type).select(*columns).collect()))


def test_items_from_several_layouts(source_directory, caplog):
    products = [{"sku": 4, "title": "Oil", "stock": True, "tags": ["Raw"]}, {"sku": 5}]
    decimal_id = pa.array([Decimal(6)], pa.decimal128(38, 10))
    contents = {
        "a.csv": "SKU;Title;Stock;Tags\n1.0;Tea;yes;Hot|drink\n2;;0;\n3;Jam;12;\nx;Gum;1;\n",
        "b": gzip.compress("".join(map(json.dumps, products)).encode()),
        "stock=true/c.parquet": pa.table({"sku": decimal_id}),
    }
    columns = "item", "name", "available", "attributes"
    assert collect_items(source_directory, contents, T.LongType(), columns, available="stock", attributes=["tags"]) == [
        (1, "Tea", True, ["tags=hot", "tags=drink"]),
        (2, None, False, []),
        (3, "Jam", True, []),
        (4, "Oil", True, ["tags=raw"]),
        (5, None, False, []),
        (6, None, True, []),
    ]
    assert "skipping 1 of 7 rows" in caplog.text


def test_items_in_an_array_with_composite_ids(source_directory):
    album = {"artist": "A|B", "tracks": [{"title": "x", "genres": [{"name": "Pop"}, {"name": "Dub"}]}, {"title": "y"}]}
    settings = {"id": ["artist", "tracks.title"], "group": "artist", "attributes": ["tracks.genres.name"]}
    columns = "item", "group", "attributes"
    assert collect_items(source_directory, {"a.json": json.dumps(album)}, T.StringType(), columns, **settings) == [
        ("A\\|B | x", "A|B", ["tracks.genres.name=pop", "tracks.genres.name=dub"]),
        ("A\\|B | y", "A|B", []),
    ]


def test_item_groups_markets_and_release_dates(source_directory):
    contents = {
        "a.csv": "sku,genre,shops,since\na,Thriller | Horror,GB;NA,25/03/2024\na,R&B; Soul,DE,\nb,,NULL,1995\nc,,,NULL",
        "b.json": json.dumps({"sku": "d", "genre": ["y", "x"], "shops": ["FR", None], "since": "01/04/2024"}),
    }
    settings = {"group": "genre", "markets": "shops", "released": "since"}
    columns = "item", "group", "markets", F.unix_seconds("released")
    assert collect_items(source_directory, contents, T.StringType(), columns, **settings) == [
        ("a", "Horror|R&B; Soul|Thriller", "DE|GB|NA", to_epoch(2024, 3, 25)),
        ("b", None, None, to_epoch(1995, 1, 1)),
        ("c", None, None, None),
        ("d", "x|y", "FR", to_epoch(2024, 4, 1)),
    ]
    with pytest.raises(InputError, match="items.released must be a date .* not soon"):
        collect_items(
            source_directory, {"a.csv": "sku,released\na,soon", "b.json": ""}, T.StringType(), [], released="released"
        )


def test_users_have_one_market_each(source_directory):
    def collect_users(contents):
        source_directory.write_files(contents)
        spark, users = source_directory.spark, Users(path=str(source_directory.path))
        return sorted(
            read_users(spark, users, list_files(spark, users), T.LongType()).select("user", "market").dropna().collect()
        )

    contents = {"a.csv": "Customer ID,Country\n1.0,GB\n1,\n2,NA\n3,NULL", "region=DE/b.json": '{"id": 4}'}
    assert collect_users(contents) == [(1, "GB"), (2, "NA"), (4, "DE")]
    with pytest.raises(InputError, match="user 1 has two markets, 'FR' and 'GB'"):
        collect_users({"c.csv": "id,market\n1,FR"})


def test_pairs_use_the_source_columns_or_the_default_names(source_directory):
    lists = [{"who": 1, "list": [{"what": "a", "rank": 1}, {"what": "b", "rank": 2}]}, {"who": 2, "list": []}]
    contents = {"a.json": json.dumps(lists), "b.csv": "user,item\n3,é", "c.csv": "user,item\nx,a"}
    source_directory.write_files(contents)
    sources = [Source(path="/events", user="who", item="list.what", encoding="utf-16")]
    id_types = {"user": T.LongType(), "item": T.StringType()}

    def collect_pairs(name, rank_column=""):
        path = str(source_directory.path / name)
        return read_pairs(source_directory.spark, path, sources, id_types, "UTC", rank_column).collect()

    assert collect_pairs("a.json", "rank") == [(1, "a", 1.0), (1, "b", 2.0)]
    assert collect_pairs("b.csv") == [(3, "é", 1.0)]
    with pytest.raises(InputError, match="id of another type in the row with user 'x'"):
        collect_pairs("c.csv")
