"""Item attributes: their entries in the training matrix, and vectors for items that a model was not trained on."""

import logging
from typing import NamedTuple

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Compute, Model
from cfspark.data.columns import get_column_type
from cfspark.data.dataset import is_sampled_user
from cfspark.data.side_information import SideInformation, build_links, explode_attributes, select_attributes
from cfspark.engine.base import MessageType
from cfspark.engine.frames import get_arrow_schema
from cfspark.engine.partitioning import SizeEstimate, choose_num_blocks, partition_by_id
from cfspark.engine.rdd import count_cores
from cfspark.factorisation.attribute_rows import MAX_ITEM_FRACTION, AttributeScale, choose_attribute_weight
from cfspark.factorisation.links import LinkWeights, build_link_blocks, infer_linked_vectors
from cfspark.models.block_fitting import to_factor_frame
from cfspark.models.factor_model import Factors

log = logging.getLogger(__name__)

SAMPLE_PAIR_COUNT = 20_000
MIN_SAMPLE_USER_COUNT = 100
BYTES_PER_FACTOR_VALUE = 12  # at the peak of inferring vectors


class AttributeRows(NamedTuple):
    """The (attribute, item) `rows` to train on, the resolved `model.item_attribute_weight`, and their values."""

    rows: DataFrame
    weight: float
    scale: AttributeScale


def prepare_attribute_rows(pairs: DataFrame, size: SizeEstimate, items: DataFrame, settings: Model) -> AttributeRows:
    """Weigh the `attributes` of `items` against a bounded sample of the (user, item, value) `pairs` of `size`."""
    rows = explode_attributes(items, "item", get_column_type(pairs, "item"))
    fraction = max(SAMPLE_PAIR_COUNT / size.pair_count, MIN_SAMPLE_USER_COUNT / size.user_count)
    sample = pairs.where(is_sampled_user(fraction) & (F.col("value") > 0)).toArrow()
    weight = settings.item_attribute_weight
    if weight is None:
        sample_items = F.broadcast(pairs.sparkSession.createDataFrame(sample.select(["item"])))
        sample_rows = rows.join(sample_items, "item", "semi").select(F.xxhash64("attribute"), "item").toArrow()
        weight = choose_attribute_weight(sample, sample_rows)
        if not weight:
            log.info("  the item attributes do not predict the events, so they serve only items without events")
    max_item_count = MAX_ITEM_FRACTION * items.where(F.size("attributes") > 0).count()
    mean_strength = pc.mean(sample["value"]).as_py() or 1
    return AttributeRows(rows, weight, AttributeScale(weight * mean_strength, max_item_count))


def cold_item_factors(model: Factors, items: DataFrame) -> DataFrame:
    """Compute vectors from attributes, for the items on which `model` was not trained.

    An attribute's vector is the mean of its trained items' vectors, and a cold item's is the mean of its attributes'.
    It is therefore on the scale of the trained vectors. Passing `items` to `factorise` also improves those.

    Args:
        model: The trained factors.
        items: The columns `item` and `attributes` (an array of strings), for trained and for cold items.
    Returns: (id, factors) for each cold item that shares an attribute with a trained item.
    Raises: InputError, if a column of `items` is missing or has another type.
    """
    id_type, vector_size = get_column_type(model.items, "id"), model.fit.params.vector_size
    rows = select_attributes(items, "item", id_type).withColumnRenamed("item", "user")
    links = build_links(SideInformation(users=rows), id_type)
    assert links is not None
    total_bytes = BYTES_PER_FACTOR_VALUE * vector_size * model.fit.stats.item_count
    block_count = choose_num_blocks(lambda count: total_bytes / count, count_cores(items.sparkSession), Compute())
    link_rows = partition_by_id(links, MessageType.LINKS, block_count)
    link_blocks = build_link_blocks(link_rows, get_arrow_schema(links).field("user").type)
    vectors = partition_by_id(model.items, MessageType.ROWS, block_count)
    inferred = infer_linked_vectors(link_blocks, vectors, LinkWeights(0, 1, vector_size, min_member_count=1))
    for dataset in (link_rows, link_blocks.blocks, vectors):
        dataset.unpersist()
    return to_factor_frame(inferred.output.filter_by_type(MessageType.ROWS), id_type)
