"""Runs a factorisation on partitioned DataFrames: across the cluster, or inside one task if there is one block."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from cfspark.config import Compute, Model
from cfspark.data.columns import VECTOR_TYPE, build_struct_type
from cfspark.engine.base import BlockDataset, LocalBlockDataset, Message, MessageType
from cfspark.engine.frames import iterate_payloads, to_dataframe
from cfspark.engine.partitioning import SizeEstimate, choose_num_blocks, partition_by_id
from cfspark.engine.rdd import RddBlockDataset
from cfspark.errors import InputError
from cfspark.factorisation.als import FactorBlocks
from cfspark.factorisation.attribute_rows import AttributeScale
from cfspark.factorisation.blocks import BUILD_BYTES_PER_ENTRY, MatrixBlocks, build_blocks
from cfspark.factorisation.defaults import get_max_rank
from cfspark.factorisation.fitting import ProgressCallback, TrainingSummary
from cfspark.factorisation.links import LinkBlocks, build_link_blocks
from cfspark.kernels.vector import get_padded_size
from cfspark.models.factor_model import Factors

log = logging.getLogger(__name__)

# Up to this value of pairs x padded rank, the overhead of a Spark job exceeds the half-step that it runs.
MAX_SINGLE_TASK_WORK = 2**28
OUTPUT_TYPES = MessageType.USERS, MessageType.ITEMS, MessageType.ATTRIBUTES


class FitInputs(NamedTuple):
    """The blocked inputs of a `FitFunction`. The factors are ROWS messages with tables of (id, factors)."""

    blocks: MatrixBlocks
    item_factors: BlockDataset | None
    user_factors: BlockDataset | None
    links: LinkBlocks | None


type FitFunction = Callable[[FitInputs, ProgressCallback | None], tuple[FactorBlocks, TrainingSummary]]


@dataclass(frozen=True)
class BlockFit:
    """Builds the blocks of pairs with the Arrow `schema`, and calls `fit_function` on them."""

    fit_function: FitFunction
    schema: pa.Schema
    ratings: bool
    attribute_scale: AttributeScale | None = None

    def fit_pairs(
        self, rows: BlockDataset, frames: Mapping[MessageType, DataFrame], progress: ProgressCallback | None = None
    ) -> Factors:
        """Return the fitted factors.

        Args:
            rows: Tables of (user, item, value) in their user blocks.
            frames: Further inputs, which are partitioned by their first column: the (id, factors) of ITEMS and of
                USERS, the (attribute, item) of ATTRIBUTES, and the (user, friend, attributes) of LINKS.
            progress: Called with the number and the loss of each iteration.
        """
        with ExitStack() as cleanup:
            inputs: dict[MessageType, BlockDataset] = {MessageType.ROWS: rows}
            for input_type, frame in frames.items():
                is_factors = input_type in (MessageType.ITEMS, MessageType.USERS) and rows.num_partitions > 1
                inputs[input_type] = partition_by_id(
                    frame, MessageType.ROWS if is_factors else input_type, rows.num_partitions
                )
                cleanup.callback(inputs[input_type].unpersist)
            if rows.num_partitions > 1:
                factors, summary = self._fit_blocks(inputs, progress)
                outputs = [factors.users, factors.items, *filter(None, [factors.linked])]
                tables = _select_tables(factors)
            else:
                output, summary = self._fit_in_single_task(inputs)
                outputs = [output]
                tables = {name: output.filter_by_type(name) for name in OUTPUT_TYPES}
                for iteration, loss in enumerate(summary.losses, 1):
                    if progress:
                        progress(iteration, loss)
        user_type, item_type = (from_arrow_type(self.schema.field(name).type) for name in ("user", "item"))
        has_attributes = summary.params.objective.user_attribute_reg
        return Factors(
            to_factor_frame(tables[MessageType.USERS], user_type),
            to_factor_frame(tables[MessageType.ITEMS], item_type),
            summary,
            to_factor_frame(tables[MessageType.ATTRIBUTES], T.StringType())
            if has_attributes and MessageType.ATTRIBUTES in tables
            else None,
            cleanups=tuple(output.unpersist for output in outputs),
        )

    def _fit_blocks(
        self, inputs: Mapping[MessageType, BlockDataset], progress: ProgressCallback | None
    ) -> tuple[FactorBlocks, TrainingSummary]:
        rows = inputs[MessageType.ROWS]
        if MessageType.ATTRIBUTES in inputs:
            rows = rows.concat_partitions(inputs[MessageType.ATTRIBUTES])
        with ExitStack() as cleanup:
            blocks = build_blocks(rows, self.schema.empty_table(), not self.ratings, self.attribute_scale)
            cleanup.callback(blocks.unpersist)
            if rows.num_partitions > 1:
                largest_share = blocks.stats.max_block_pair_count / blocks.stats.pair_count
                log.info(f"  {rows.num_partitions} blocks per side; the largest holds {largest_share:.1%} of the pairs")
            links = None
            if MessageType.LINKS in inputs:
                links = build_link_blocks(inputs[MessageType.LINKS], self.schema.field("user").type)
                cleanup.callback(links.blocks.unpersist)
            factors = inputs.get(MessageType.ITEMS), inputs.get(MessageType.USERS)
            return self.fit_function(FitInputs(blocks, *factors, links), progress)

    def _fit_in_single_task(self, inputs: Mapping[MessageType, BlockDataset]) -> tuple[BlockDataset, TrainingSummary]:
        """Return a persisted dataset with messages of the `OUTPUT_TYPES`, and the summary."""
        rows, *other_inputs = inputs.values()
        output = rows.concat_partitions(*other_inputs).map_partitions(self._run_local_fit).persist()
        (result,) = output.filter_by_type(MessageType.RESULT).collect()
        if isinstance(result, InputError):
            output.unpersist()
            raise result
        return output, result

    def _run_local_fit(self, _: int, messages: Iterator[Message]) -> Iterator[Message]:
        partitions: dict[MessageType, list[Message]] = {}
        for message in messages:
            is_factors = message.type in (MessageType.ITEMS, MessageType.USERS)
            partitions.setdefault(message.type, []).append(
                message._replace(type=MessageType.ROWS) if is_factors else message
            )
        try:
            factors, summary = self._fit_blocks({key: LocalBlockDataset([partitions[key]]) for key in partitions}, None)
        except InputError as error:
            yield Message(MessageType.RESULT, 0, error)  # If raised, it would reach the driver as a Java stack trace.
            return
        for output_type, tables in _select_tables(factors).items():
            yield from (Message(output_type, 0, table) for table in tables.collect())
        yield Message(MessageType.RESULT, 0, summary)


def to_factor_frame(tables: BlockDataset, id_type: T.DataType) -> DataFrame:
    """Convert messages with tables of (id, factors), which are in the blocks of their ids, to a DataFrame."""
    schema = build_struct_type(id=id_type, factors=VECTOR_TYPE)
    return to_dataframe(cast(RddBlockDataset, tables), iterate_payloads, schema, is_partitioned_by_id=True)


def _select_tables(factors: FactorBlocks) -> dict[MessageType, BlockDataset]:
    users = factors.users.concat_partitions(factors.linked) if factors.linked else factors.users
    tables = {
        MessageType.USERS: users.filter_by_type(MessageType.ROWS),
        MessageType.ITEMS: factors.items.filter_by_type(MessageType.ROWS),
    }
    if factors.linked:
        tables[MessageType.ATTRIBUTES] = factors.linked.filter_by_type(MessageType.ATTRIBUTES)
    return tables


def estimate_task_bytes(size: SizeEstimate, rank: int, num_blocks: int) -> float:
    """Estimate the peak memory of a training task: building a block, or holding its src table and two states."""
    # A block needs the most src rows when all rows have the same length.
    src_row_count = max(
        row_count * (1 - (1 - 1 / num_blocks) ** (size.pair_count / max(row_count, 1)))
        for row_count in (size.user_count, size.item_count)
    )
    state_row_count = (size.user_count + size.item_count) / num_blocks
    solve_bytes = (2 * get_padded_size(rank) + 4) * (src_row_count + state_row_count)
    return max(BUILD_BYTES_PER_ENTRY * size.pair_count / num_blocks, solve_bytes)


def choose_training_blocks(settings: Model, compute: Compute, core_count: int, size: SizeEstimate) -> int:
    """Return the number of blocks per side for training on a matrix of `size`.

    Raises: InputError, if the method is SGD and one task would exceed `compute.memory_mb`.
    """
    rank = get_max_rank(settings, size.pair_count)
    single_task_mb = estimate_task_bytes(size, rank, 1) / 2**20
    fits_single_task = single_task_mb <= compute.memory_mb
    if settings.method == "sgd":
        if not fits_single_task:
            raise InputError(
                f"SGD runs in one task, where {size.pair_count:,} ratings need {single_task_mb:,.0f} MB. "
                f"Use model.method = 'als', or raise compute.memory_mb (currently {compute.memory_mb:g})."
            )
        return 1
    if not compute.blocks and fits_single_task and size.pair_count * get_padded_size(rank) <= MAX_SINGLE_TASK_WORK:
        return 1
    return choose_num_blocks(partial(estimate_task_bytes, size, rank), core_count, compute)
