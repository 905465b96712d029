"""`BlockDataset`, the distributed abstraction: a partitioned collection of typed messages.

An algorithm is written once against the protocol. `RddBlockDataset` runs it on a cluster. `LocalBlockDataset` runs it
inside one process, so that a small job or one trial of a sweep needs no shuffle.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum, auto
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self


class MessageType(IntEnum):
    """Identifies the payload of a message, so that a dataset can be filtered without deserialising it."""

    ROWS = auto()  # An Arrow table.
    IDS = auto()  # An Arrow table of items.
    NEIGHBOURS = auto()  # An Arrow table of item neighbours.
    BLOCK_INDEX = auto()  # The ids and routing of one matrix block.
    IN_BLOCK = auto()  # A row range of one matrix block.
    SHARD = auto()  # One user block's entries for one group of items.
    USERS = auto()  # An Arrow table of user factors.
    ITEMS = auto()  # An Arrow table of item factors.
    STATE = auto()  # The quantised factors that a block keeps between half-steps.
    FACTORS = auto()  # Factors or partial normal equations for a block of the other side.
    ATTRIBUTES = auto()  # An Arrow table of item attributes.
    LINKS = auto()  # An Arrow table of users' friends and attributes, or one block of them.
    PRIORS = auto()  # The linked vectors of some users, summed.
    RESULT = auto()  # A small value for the driver.


class Message(NamedTuple):
    """One record. `partition` is its destination in a shuffle."""

    type: MessageType
    partition: int
    payload: Any


type Task[T] = Callable[[int, Iterator[T]], Iterable[Message]]


class BlockDataset(Protocol):
    """An immutable, partitioned collection of messages. Transformations may be lazy."""

    @property
    def num_partitions(self) -> int: ...

    def map_partitions(self, task: Task[Message]) -> Self:
        """Replace each partition with the output of `task(partition_index, messages)`."""

    def filter_by_type(self, message_type: MessageType) -> Self:
        """Keep the messages of `message_type`, in order."""

    def shuffle(self, num_partitions: int) -> Self:
        """Move each message to partition `message.partition % num_partitions`. The order within it is undefined."""

    def run_shuffle(self) -> Self:
        """Run the map side of a preceding `shuffle` now, so that its input can be unpersisted."""

    def concat_partitions(self, *others: Self) -> Self:
        """Append to each partition the partition with the same index of each of `others`, in argument order.

        Every operand must derive from a `shuffle` into the same number of partitions.
        """

    def persist(self, checkpoint: bool = False) -> Self:
        """Cache the messages when they are first computed.

        With `checkpoint`, they are also written to the session's checkpoint directory, if it has one.
        """

    def unpersist(self) -> None:
        """Free the cache and the shuffle files of this dataset. A later read recomputes it."""

    def collect(self) -> list[Any]:
        """Return the payloads, in partition order."""


class LocalBlockDataset:
    """An eager `BlockDataset` in the memory of one process."""

    def __init__(self, partitions: Iterable[Iterable[Message]]) -> None:
        self._partitions = [list(partition) for partition in partitions]

    @property
    def num_partitions(self) -> int:
        return len(self._partitions)

    def map_partitions(self, task: Task[Message]) -> LocalBlockDataset:
        return LocalBlockDataset(task(index, iter(partition)) for index, partition in enumerate(self._partitions))

    def filter_by_type(self, message_type: MessageType) -> LocalBlockDataset:
        return self.map_partitions(
            lambda _, messages: (message for message in messages if message.type == message_type)
        )

    def shuffle(self, num_partitions: int) -> LocalBlockDataset:
        partitions: list[list[Message]] = [[] for _ in range(num_partitions)]
        for message in chain.from_iterable(self._partitions):
            partitions[message.partition % num_partitions].append(message)
        return LocalBlockDataset(partitions)

    def run_shuffle(self) -> LocalBlockDataset:
        return self

    def concat_partitions(self, *others: LocalBlockDataset) -> LocalBlockDataset:
        partition_groups = zip(self._partitions, *(other._partitions for other in others), strict=True)
        return LocalBlockDataset(map(chain.from_iterable, partition_groups))

    def persist(self, checkpoint: bool = False) -> LocalBlockDataset:
        return self

    def unpersist(self) -> None:
        """Do nothing: the garbage collector frees the messages."""

    def collect(self) -> list[Any]:
        return [message.payload for message in chain.from_iterable(self._partitions)]


def group_payloads(messages: Iterable[Message]) -> dict[MessageType, list[Any]]:
    """Return the payloads of `messages` by type, in order. A type without messages maps to an empty list."""
    payloads: dict[MessageType, list[Any]] = {message_type: [] for message_type in MessageType}
    for message in messages:
        payloads[message.type].append(message.payload)
    return payloads


def sum_partitions(dataset: BlockDataset, fan_in: int = 32) -> list[Any]:
    """Sum the payloads of `dataset` element-wise, in an order that does not depend on task scheduling.

    Args:
        dataset: Its payloads are tuples of numbers or arrays, all of the same length.
        fan_in: The maximum number of partitions that the driver or one task sums. More use a tree aggregation.
    Returns: The sum of each tuple element.
    """

    def sum_payloads(payloads: Iterable[Any]) -> list[Any]:
        return [sum(elements) for elements in zip(*payloads, strict=True)]

    def send_to_group(partition_index: int, messages: Iterator[Message]) -> Iterator[Message]:
        for message in messages:
            yield Message(MessageType.RESULT, partition_index // fan_in, (partition_index, message.payload))

    def sum_group(partition_index: int, messages: Iterator[Message]) -> Iterator[Message]:
        indexed_payloads = sorted((message.payload for message in messages), key=lambda pair: pair[0])
        yield Message(MessageType.RESULT, partition_index, sum_payloads(payload for _, payload in indexed_payloads))

    if dataset.num_partitions <= fan_in:
        return sum_payloads(dataset.collect())
    group_count = -(-dataset.num_partitions // fan_in)
    return sum_partitions(dataset.map_partitions(send_to_group).shuffle(group_count).map_partitions(sum_group), fan_in)
