import numpy as np
import pytest
from pyspark.sql import functions as F

from cfspark import Compute, InputError, Neighbours, item_neighbours
from tests import oracles
from tests.support import group_lists, make_clustered_matrix, to_pair_frame


def count_shuffled_bytes(spark):
    context = spark.sparkContext._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    executors = context.statusStore().executorList(True)
    return sum(executors.apply(index).totalShuffleWrite() for index in range(executors.size()))


@pytest.mark.parametrize(("ratings", "centre", "norms"), [(False, "all", "full"), (True, "user", "shared")])
def test_default_similarity_on_several_blocks_matches_dense_oracle(spark, ratings, centre, norms):
    values, settings = make_clustered_matrix(), Neighbours(k=6, shrinkage=3, min_support=2)
    similarities, supports = oracles.compute_similarities(values, centre, norms, shrinkage=3, min_support=2)
    rows = item_neighbours(
        to_pair_frame(spark, values), settings, ratings=ratings, compute=Compute(blocks=3)
    ).toPandas()
    np.testing.assert_allclose(rows["similarity"], similarities[rows["item"], rows["neighbour"]], atol=1e-5)
    assert np.array_equal(rows["support"], supports[rows["item"], rows["neighbour"]])
    similarities_by_item = group_lists(rows, "item", "similarity")
    for item, row in enumerate(similarities):
        np.testing.assert_allclose(similarities_by_item.get(item, []), np.sort(row[row > 1e-6])[::-1][:6], atol=1e-5)


def test_tiled_result_equals_single_task_result(spark):
    pairs, targets = to_pair_frame(spark, make_clustered_matrix()), spark.range(5, 40).toDF("item")
    single_task_rows, tiled_rows = (
        sorted(item_neighbours(pairs, Neighbours(k=5), targets=targets, compute=compute).collect())
        for compute in (Compute(), Compute(blocks=2, memory_mb=0.01))
    )
    assert tiled_rows == single_task_rows
    assert len(tiled_rows) == 200
    assert min(row.neighbour for row in tiled_rows) == 5


def test_centring_constant_values_is_rejected(spark):
    with pytest.raises(InputError, match='neighbours.centre = "user"'):
        item_neighbours(to_pair_frame(spark, np.ones((2, 2))), Neighbours(centre="user"))


def test_shuffle_is_linear_in_entries_when_one_user_has_every_item(spark):
    skewed_user = spark.range(5000).select(F.lit(-1).cast("long").alias("user"), F.col("id").alias("item"))
    other_users = spark.range(2500).select(F.floor(F.col("id") / 10).alias("user"), F.col("id").alias("item"))
    initial_bytes = count_shuffled_bytes(spark)
    settings = Neighbours(k=5, min_support=1)
    rows = item_neighbours(skewed_user.union(other_users), settings, compute=Compute(blocks=2)).toPandas()
    assert len(rows) == 25_000
    assert group_lists(rows, "item", "neighbour")[12] == [10, 11, 13, 14, 15]
    assert 0 < count_shuffled_bytes(spark) - initial_bytes < 200 * 7500  # The skewed user has 25 million item pairs.
