"""The contract of `BlockDataset`, on both implementations."""

import numpy as np
import pyarrow as pa
import pytest

from cfspark.engine.base import LocalBlockDataset, Message, MessageType, sum_partitions
from cfspark.engine.frames import read_blocks


@pytest.fixture(params=["local", "rdd"])
def create_dataset(request):
    """A function from a list of messages per partition to a dataset on which `concat_partitions` is defined."""
    if request.param == "local":
        return LocalBlockDataset
    spark = request.getfixturevalue("spark")

    def create_rdd_dataset(partitions):
        empty_dataset = read_blocks(spark.range(1, numPartitions=1), lambda *_: []).shuffle(len(partitions))
        return empty_dataset.map_partitions(lambda index, _: partitions[index])

    return create_rdd_dataset


def make_messages(*payloads, message_type=MessageType.ROWS, partition=0):
    return [Message(message_type, partition, payload) for payload in payloads]


def collect_partitions(dataset):
    return dataset.map_partitions(
        lambda index, messages: [Message(MessageType.RESULT, index, [message.payload for message in messages])]
    ).collect()


def test_map_partitions_receives_every_partition_with_its_index(create_dataset):
    dataset = create_dataset([make_messages("a", "b"), [], make_messages("c")])
    summaries = dataset.map_partitions(
        lambda index, messages: [Message(MessageType.RESULT, 0, (index, [message.payload for message in messages]))]
    )
    assert summaries.num_partitions == 3
    assert summaries.collect() == [(0, ["a", "b"]), (1, []), (2, ["c"])]


def test_task_may_leave_input_unread(create_dataset):
    dataset = create_dataset([make_messages("a", "b"), make_messages("c", "d")])
    assert dataset.map_partitions(lambda _, messages: [next(messages)]).collect() == ["a", "c"]


def test_filter_by_type_preserves_order(create_dataset):
    messages = [Message(message_type, 7, (message_type, copy)) for copy in range(2) for message_type in MessageType]
    dataset = create_dataset([messages])
    for message_type in (min(MessageType), MessageType.STATE, max(MessageType)):
        assert dataset.filter_by_type(message_type).collect() == [(message_type, 0), (message_type, 1)]


@pytest.mark.parametrize("num_partitions", [2, 3])
def test_shuffle_routes_by_partition_modulo_count(create_dataset, num_partitions):
    messages = [Message(list(MessageType)[number], number, number) for number in range(10)]
    shuffled = create_dataset([messages[:5], messages[5:]]).shuffle(num_partitions).run_shuffle()
    expected = [list(range(index, 10, num_partitions)) for index in range(num_partitions)]
    assert [sorted(payloads) for payloads in collect_partitions(shuffled)] == expected


def test_concat_partitions_preserves_argument_order(create_dataset):
    first = create_dataset([make_messages("a", "b"), make_messages("c")])
    second = create_dataset([[], make_messages("d")]).filter_by_type(MessageType.ROWS)
    third = create_dataset([make_messages("e", partition=1), make_messages("f")]).shuffle(2)
    assert collect_partitions(first.concat_partitions(second, third)) == [["a", "b", "f"], ["c", "d", "e"]]


def test_unpersisted_dataset_remains_readable(create_dataset):
    shuffled = create_dataset([make_messages("a", partition=1), make_messages("b")]).shuffle(2)
    dataset = shuffled.filter_by_type(MessageType.ROWS).persist(checkpoint=True)
    assert dataset.collect() == ["b", "a"]
    dataset.unpersist()
    assert dataset.collect() == ["b", "a"]


def test_array_and_table_payloads_survive_shuffle(create_dataset):
    arrays = [np.arange(3, dtype=np.int8), np.empty((0, 4)), np.arange(12, dtype="f4").reshape(3, 4).T]
    table = pa.table({"id": ["é", None], "factors": [[1.0], []]})
    ((actual_arrays, actual_table),) = create_dataset([make_messages((arrays, table))]).shuffle(2).collect()
    assert actual_table == table
    for actual, expected in zip(actual_arrays, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable


@pytest.mark.parametrize("fan_in", [2, 32])
def test_sum_partitions_adds_tuple_elements(create_dataset, fan_in):
    dataset = create_dataset([make_messages((index, np.ones(2))) for index in range(5)])
    index_sum, vector_sum = sum_partitions(dataset, fan_in)
    assert (index_sum, list(vector_sum)) == (10, [5, 5])
