"""Factorisation of a table that fits in one process."""

from typing import NamedTuple

import pyarrow as pa

from cfspark.config import Model
from cfspark.engine.base import LocalBlockDataset, Message, MessageType
from cfspark.factorisation.blocks import MatrixBlocks, build_blocks
from cfspark.factorisation.fitting import TrainingSummary, fit_factors


class LocalFactors(NamedTuple):
    """`users` and `items` have the columns (id, factors)."""

    users: pa.Table
    items: pa.Table
    summary: TrainingSummary


def build_local_blocks(pairs: pa.Table, ratings: bool) -> MatrixBlocks:
    """Return the one-block matrix of the (user, item, value) rows `pairs`."""
    rows = LocalBlockDataset([[Message(MessageType.ROWS, 0, pairs)]])
    return build_blocks(rows, pairs.schema.empty_table(), not ratings)


def fit_local_factors(blocks: MatrixBlocks, settings: Model, ratings: bool) -> LocalFactors:
    """Fit factors to `blocks` from a cold start."""
    factor_blocks, summary = fit_factors(settings, ratings, blocks)
    sides = factor_blocks.users, factor_blocks.items
    users, items = (pa.concat_tables(side.filter_by_type(MessageType.ROWS).collect()) for side in sides)
    return LocalFactors(users, items, summary)
