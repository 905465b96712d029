"""Links between users: friendships and shared attributes, which pull a user's vector towards other users' vectors.

The penalty is  social_reg * Σ |x_u - x_f|²  over friendships, plus  user_attribute_reg * Σ |x_u - m_a|²  over each
user's attributes, where m_a is the mean vector of the users with attribute a. In a user's normal equations it adds a
weight to the diagonal and a weighted sum of vectors to the right-hand side: the user's `Priors`.

Links are stored in the block of their user. A block receives one copy of each friend's vector, and contributes one
partial sum to each attribute, so no task gathers all friends' links or all users of an attribute.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfspark.engine.base import BlockDataset, Message, MessageType, group_payloads, sum_partitions
from cfspark.kernels import Array
from cfspark.kernels.arrays import (
    encode_ids,
    get_column,
    lookup_indices,
    lookup_sorted_indices,
    slice_rows,
    to_list_array,
    to_matrix,
)
from cfspark.kernels.quantisation import (
    QuantisedFactors,
    allocate_quantised,
    iterate_row_chunks,
    multiply_quantised,
    quantise,
)


class LinkStats(NamedTuple):
    """The mean number of friends and of attributes, among the users who have any; 0 if no user has."""

    mean_friend_count: float = 0
    mean_attribute_count: float = 0


class LinkBlocks(NamedTuple):
    """One cached `_LinkBlock` in the partition of each user block."""

    blocks: BlockDataset
    stats: LinkStats


@dataclass(frozen=True)
class LinkWeights:
    """The coefficients of the penalty for vectors of length `width`.

    An attribute has no effect unless `min_member_count` users with a vector have it. The mean of one user would be
    that user's own vector.
    """

    friend: float
    attribute: float
    width: int
    min_member_count: int = 2


class Priors(NamedTuple):
    """For each of `ids`, the sum of the weights of its links, and the weighted sum of the linked vectors."""

    ids: pa.Array
    weights: Array
    sums: QuantisedFactors


class LinkedVectors(NamedTuple):
    """A persisted dataset, and the matrix whose trace is the penalty."""

    output: BlockDataset
    penalty_gram: Array


class _Targets(NamedTuple):
    ids: pa.Array
    offsets: Array  # Delimit the hash blocks of `ids`.
    matrix: sparse.csr_array  # Users x `ids`, with entries of 1.


class _LinkBlock(NamedTuple):
    user_ids: pa.Array
    friends: _Targets
    attributes: _Targets
    out_links: list[Array]  # For each block, the users who have a friend in it.


class _FriendVectors(NamedTuple):
    """The vectors of consecutive friends among those in `source_block`."""

    source_block: int
    first_row: int
    vectors: QuantisedFactors


class _AttributeSums(NamedTuple):
    """The sum of the vectors of each attribute's users, with their number as the last column."""

    user_block: int
    ids: pa.Array
    sums: Array


def build_link_blocks(rows: BlockDataset, id_type: pa.DataType) -> LinkBlocks:
    """Build and cache the link blocks.

    Args:
        rows: Tables of (user, friend, attributes), each row in the partition of its user's hash. A row has a friend or
            a list of attributes. A friendship has a row in each direction, and rows may repeat.
        id_type: The type of `user` and `friend`.
    """
    output = rows.map_partitions(partial(_build_link_block, id_type, rows.num_partitions)).persist()
    (counts,) = sum_partitions(output.filter_by_type(MessageType.RESULT))
    return LinkBlocks(output, LinkStats(*(counts[:, 0] / np.maximum(counts[:, 1], 1)).tolist()))


def compute_priors(links: LinkBlocks, vectors: BlockDataset, weights: LinkWeights) -> LinkedVectors:
    """Sum each user's linked vectors into PRIORS messages, which are in the user's block.

    Args:
        links: The links.
        vectors: For each user block, its BLOCK_INDEX and its STATE, or ROWS with tables of (id, factors).
        weights: The penalty.
    """
    return _sum_linked_vectors(links, vectors, weights, infers_vectors=False)


def infer_linked_vectors(links: LinkBlocks, vectors: BlockDataset, weights: LinkWeights) -> LinkedVectors:
    """Like `compute_priors`, but output tables of (id, factors).

    The ROWS tables have the weighted mean of the linked vectors for each user who has no vector. The ATTRIBUTES
    tables have the mean vector of each attribute.
    """
    return _sum_linked_vectors(links, vectors, weights, infers_vectors=True)


def _sum_linked_vectors(
    links: LinkBlocks, vectors: BlockDataset, weights: LinkWeights, infers_vectors: bool
) -> LinkedVectors:
    num_blocks = links.blocks.num_partitions
    inputs = links.blocks.filter_by_type(MessageType.LINKS).concat_partitions(vectors)
    sent = inputs.map_partitions(partial(_send_vectors, weights.width)).shuffle(num_blocks)
    shuffles = [sent]
    if links.stats.mean_attribute_count:
        partial_sums = sent.filter_by_type(MessageType.SHARD)
        shuffles.append(partial_sums.map_partitions(partial(_reduce_attribute_sums, weights)).shuffle(num_blocks))
    inputs = inputs.concat_partitions(sent.filter_by_type(MessageType.FACTORS), *shuffles[1:])
    output = inputs.map_partitions(partial(_sum_block, weights, infers_vectors)).persist()
    (gram,) = sum_partitions(output.filter_by_type(MessageType.RESULT))
    for shuffle in shuffles:
        shuffle.unpersist()
    return LinkedVectors(output, (gram + gram.T) / 2)


def _build_link_block(
    id_type: pa.DataType, num_blocks: int, block: int, messages: Iterator[Message]
) -> Iterator[Message]:
    schema = pa.schema({"user": id_type, "friend": id_type, "attributes": pa.list_(pa.string())})
    table = pa.concat_tables([schema.empty_table(), *(message.payload.cast(schema) for message in messages)])
    user_ids, users, _ = encode_ids(table["user"])
    labels, label_rows = pc.list_flatten(table["attributes"]), pc.list_parent_indices(table["attributes"]).to_numpy()
    all_targets = []
    for values, rows, is_used in (
        (table["friend"], users, table["friend"].is_valid()),
        (labels, users[label_rows], pc.not_equal(labels, "").fill_null(False)),
    ):
        ids, columns, offsets = encode_ids(values.filter(is_used), num_blocks)
        entries = np.ones(len(columns), np.float32), (rows[is_used.to_numpy()], columns)
        all_targets.append(_Targets(ids, offsets, sparse.csr_array(entries, (len(user_ids), len(ids))).sign()))
    friends, attributes = all_targets
    yield Message(MessageType.LINKS, block, _LinkBlock(user_ids, friends, attributes, _build_out_links(friends)))
    counts = [(matrix.nnz, np.count_nonzero(np.diff(matrix.indptr))) for _, _, matrix in all_targets]
    yield Message(MessageType.RESULT, block, (np.array(counts),))


def _build_out_links(friends: _Targets) -> list[Array]:
    """Friendships are symmetric, so each result is exactly the other block's friends in this one, in the same order."""
    matrix, num_blocks = friends.matrix, len(friends.offsets) - 1
    friend_blocks = np.repeat(np.arange(num_blocks), np.diff(friends.offsets))[matrix.indices]
    users_by_block = sparse.csr_array(
        (matrix.data, friend_blocks, matrix.indptr), (matrix.shape[0], num_blocks)
    ).tocsc()
    users_by_block.sum_duplicates()
    return np.split(users_by_block.indices, users_by_block.indptr[1:-1])


def _align_vectors(ids: pa.Array, width: int, payloads: dict[MessageType, list[Any]]) -> QuantisedFactors:
    """Return the vector of each of `ids` from `payloads`. Its scale is 0 if there is none."""
    tables = payloads[MessageType.ROWS]
    chunks = [chunk.factors for chunk in payloads[MessageType.STATE]]
    chunks += [quantise(to_matrix(table[1], width).copy()) for table in tables]
    id_arrays = [index.ids for index in payloads[MessageType.BLOCK_INDEX]] + [get_column(table, 0) for table in tables]
    vectors = allocate_quantised(len(ids), width)
    _scatter_chunks(vectors, lookup_sorted_indices(pa.chunked_array(id_arrays, ids.type), ids), chunks)
    return vectors


def _scatter_chunks(target: QuantisedFactors, rows: Array, chunks: list[QuantisedFactors]) -> None:
    """Write the concatenated `chunks` to `rows` of `target`, except where the row is -1, or beyond `rows`."""
    for chunk in chunks:
        chunk_rows, rows = rows[: len(chunk.scales)], rows[len(chunk.scales) :]
        positions = np.flatnonzero(chunk_rows >= 0)
        target.put_rows(chunk_rows[positions], chunk.take_rows(positions))


def _send_vectors(width: int, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    payloads = group_payloads(messages)
    links: _LinkBlock = payloads[MessageType.LINKS][0]
    vectors = _align_vectors(links.user_ids, width, payloads)
    has_vector = (vectors.scales > 0).astype(np.float32)
    for friend_block, users in enumerate(links.out_links):
        for rows in iterate_row_chunks(len(users), width) if friend_block != block else ():
            chunk = _FriendVectors(block, rows.start, vectors.take_rows(users[rows]))
            yield Message(MessageType.FACTORS, friend_block, chunk)

    members = links.attributes.matrix.T.tocsr()
    for attribute_block, (start, stop) in enumerate(pairwise(links.attributes.offsets)):
        if start < stop:
            matrix = slice_rows(members, start, stop)
            sums = np.column_stack([multiply_quantised(matrix, vectors), matrix @ has_vector])
            ids = links.attributes.ids.take(np.arange(start, stop))
            yield Message(MessageType.SHARD, attribute_block, _AttributeSums(block, ids, sums))


def _reduce_attribute_sums(weights: LinkWeights, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Answer each `_AttributeSums` with the totals of its attributes, and yield a table of all their means."""
    shards: list[_AttributeSums] = sorted((message.payload for message in messages), key=lambda shard: shard.user_block)
    ids, indices, _ = encode_ids(pa.chunked_array([shard.ids for shard in shards], pa.string()))
    rows_by_shard = np.split(indices, np.cumsum([len(shard.ids) for shard in shards], dtype=int))[:-1]
    totals = np.zeros((len(ids), weights.width + 1), np.float32)
    for shard, rows in zip(shards, rows_by_shard, strict=True):
        totals[rows] += shard.sums
    is_used = totals[:, -1] >= weights.min_member_count
    totals[~is_used] = 0
    for shard, rows in zip(shards, rows_by_shard, strict=True):
        yield Message(MessageType.SHARD, shard.user_block, shard._replace(sums=totals[rows]))
    means = to_list_array(totals[is_used, :-1] / totals[is_used, -1:])
    yield Message(MessageType.ATTRIBUTES, block, pa.table({"id": ids.filter(is_used), "factors": means}))


def _collect_targets(
    links: _LinkBlock, block: int, vectors: QuantisedFactors, payloads: dict[MessageType, list[Any]]
) -> QuantisedFactors:
    """Return the vectors of the block's friends, followed by those of its attributes. An absent one has scale 0."""
    friend_count = len(links.friends.ids)
    targets = allocate_quantised(friend_count + len(links.attributes.ids), vectors.values.shape[1])
    own_chunk = _FriendVectors(block, 0, vectors.take_rows(links.out_links[block]))
    for chunk in [own_chunk, *payloads[MessageType.FACTORS]]:
        targets.set_rows(links.friends.offsets[chunk.source_block] + chunk.first_row, chunk.vectors)
    if shards := payloads[MessageType.SHARD]:
        totals = np.concatenate([shard.sums for shard in shards])
        rows = friend_count + lookup_indices(pa.chunked_array([shard.ids for shard in shards]), links.attributes.ids)
        is_used = totals[:, -1] > 0
        targets.put_rows(rows[is_used], quantise(totals[is_used, :-1] / totals[is_used, -1:]))
    return targets


def _sum_block(
    weights: LinkWeights, infers_vectors: bool, block: int, messages: Iterator[Message]
) -> Iterator[Message]:
    payloads = group_payloads(messages)
    links: _LinkBlock = payloads[MessageType.LINKS][0]
    vectors = _align_vectors(links.user_ids, weights.width, payloads)
    targets = _collect_targets(links, block, vectors, payloads)
    attribute_tables = payloads[MessageType.ATTRIBUTES]
    del payloads
    matrices = [links.friends.matrix * weights.friend, links.attributes.matrix * weights.attribute]
    matrix = sparse.hstack(matrices, "csr", np.float32)
    weight_sums = matrix @ (targets.scales > 0).astype(np.float32)
    gram = np.zeros((weights.width,) * 2)
    for rows in iterate_row_chunks(len(weight_sums), weights.width):
        sums, own_vectors = (
            multiply_quantised(slice_rows(matrix, rows.start, rows.stop), targets),
            vectors.take_rows(rows),
        )
        factors, ids = own_vectors.dequantise(), links.user_ids.take(np.arange(rows.start, rows.stop))
        gram += factors.T @ (factors * weight_sums[rows, None] - sums)
        if not infers_vectors:
            yield Message(MessageType.PRIORS, block, Priors(ids, weight_sums[rows], quantise(sums)))
        elif (is_inferred := (own_vectors.scales == 0) & (weight_sums[rows] > 0)).any():
            means = to_list_array(sums[is_inferred] / weight_sums[rows][is_inferred, None])
            yield Message(MessageType.ROWS, block, pa.table({"id": ids.filter(is_inferred), "factors": means}))
    for table in attribute_tables if infers_vectors else ():
        yield Message(MessageType.ATTRIBUTES, block, table)
    yield Message(MessageType.RESULT, block, (gram,))


def align_priors(ids: pa.Array, row_count: int, width: int, chunks: list[Priors]) -> Priors:
    """Return the priors of `row_count` rows, of which the first have the sorted `ids`. Other rows have zeros."""
    rows = lookup_sorted_indices(pa.chunked_array([chunk.ids for chunk in chunks]), ids)
    priors = Priors(ids, np.zeros(row_count, np.float32), allocate_quantised(row_count, width))
    priors.weights[rows[rows >= 0]] = np.concatenate([chunk.weights for chunk in chunks])[rows >= 0]
    _scatter_chunks(priors.sums, rows, [chunk.sums for chunk in chunks])
    return priors
