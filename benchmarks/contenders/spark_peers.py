"""MLlib and Spark SQL. A `fraction` below 1 times a sample and extrapolates."""

import time

from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.mllib.linalg import Vectors
from pyspark.mllib.linalg.distributed import RowMatrix
from pyspark.sql import Window
from pyspark.sql import functions as F

from benchmarks.harness import materialise_frames, start_spark
from benchmarks.matrices import ALPHA, LIST_LENGTH, PEER_ITERATIONS, REG_BY_NU, SHRINKAGE, read_matrix
from benchmarks.timing import CORE_COUNT, extrapolate_seconds, measure_seconds

MLLIB_BLOCKS = 2 * CORE_COUNT  # MLlib's fastest block count on the machine of docs/performance.md.
PEER_PROPERTIES = {
    # MLlib allocates far more than cfspark, and is faster with the JVM's default young generation.
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -XX:+UseTransparentHugePages",
    "spark.python.daemon.module": "pyspark.daemon",  # cfspark's daemon would use CPU time to preload libraries.
}


def train_als(data_path, rank, model_path, implicit=True, extrapolate=False):
    """Time PEER_ITERATIONS iterations and save the model; or, with `extrapolate`, time one and multiply."""
    spark = start_spark(**PEER_PROPERTIES)
    blas_name = spark._jvm.dev.ludovic.netlib.blas.BLAS.getInstance().getClass().getSimpleName()
    if blas_name != "JNIBLAS":
        raise RuntimeError(f"MLlib uses {blas_name}. Install a native BLAS, such as Debian's libopenblas0-serial.")

    def fit_model(fraction):
        estimator = _create_estimator(rank, implicit).setMaxIter(round(fraction * PEER_ITERATIONS))
        model = estimator.fit(spark.read.parquet(data_path))
        materialise_frames(model.userFactors, model.itemFactors)
        return model

    if extrapolate:
        return {"seconds": extrapolate_seconds(fit_model, 1 / PEER_ITERATIONS)}
    start_time = time.perf_counter()
    model = fit_model(1)
    seconds = time.perf_counter() - start_time
    model.write().overwrite().save(model_path)
    return {"seconds": seconds}


def recommend_top_n(model_path, rank, fraction):
    """Time MLlib's top-N, which does not exclude seen items, with the factors that cfspark saved."""
    spark, copy_path = start_spark(**PEER_PROPERTIES), f"{model_path}-copy"
    # The fit of one rating warms up the session, and supplies the metadata of a saved model.
    ALS(rank=rank, maxIter=0).fit(spark.sql("SELECT 0 user, 0 item, 1f rating")).write().overwrite().save(copy_path)
    for side in ("user", "item"):
        spark.read.parquet(f"{model_path}/{side}Factors").write.parquet(f"{copy_path}/{side}Factors", mode="overwrite")
    model = ALSModel.load(copy_path)

    def recommend_for_sample(sample_fraction):
        if sample_fraction < 1:
            users = model.userFactors.where(_build_sample_filter("id", sample_fraction)).selectExpr("id AS user")
            materialise_frames(model.recommendForUserSubset(users, LIST_LENGTH))
        else:
            materialise_frames(model.recommendForAllUsers(LIST_LENGTH))

    return {"seconds": extrapolate_seconds(recommend_for_sample, fraction)}


def run_self_join(data_path, fraction):
    """Time the cosine top-k of each item as a SQL self-join, for a `fraction` of the items."""
    spark = start_spark(**PEER_PROPERTIES, **{"spark.sql.shuffle.partitions": "64"})

    def join_sample(sample_fraction):
        pairs = spark.read.parquet(data_path)
        norms = pairs.groupBy("item").agg(F.sqrt(F.sum(F.col("value") ** 2)).alias("norm"))
        unit_pairs = pairs.join(F.broadcast(norms), "item").selectExpr("user", "item", "value / norm AS item_value")
        sampled_pairs = unit_pairs.where(_build_sample_filter("item", max(sample_fraction, 1e-4)))
        products = sampled_pairs.join(unit_pairs.toDF("user", "neighbour", "neighbour_value"), "user")
        similarity = F.sum(F.col("item_value") * F.col("neighbour_value")) * F.count("*") / (F.count("*") + SHRINKAGE)
        scores = products.where("item != neighbour").groupBy("item", "neighbour").agg(similarity.alias("similarity"))
        rank = F.row_number().over(Window.partitionBy("item").orderBy(F.desc("similarity")))
        materialise_frames(scores.withColumn("rank", rank).where(F.col("rank") <= LIST_LENGTH))

    return {"seconds": extrapolate_seconds(join_sample, fraction)}


def run_column_similarities(data_path, fraction):
    """Time `columnSimilarities` on a `fraction` of the users, without building the rows or selecting the top k."""
    spark = start_spark(**PEER_PROPERTIES)
    matrix = read_matrix(data_path)[0].sorted_indices()
    user_count, item_count = matrix.shape
    wrappers = {}  # The Java matrix is released when its Python wrapper is garbage-collected.
    for sample_fraction in (0, fraction):
        sample = matrix[: max(int(sample_fraction * user_count), 1)]
        rows = [Vectors.sparse(item_count, row.indices, row.data) for row in sample]
        row_matrix = RowMatrix(spark.sparkContext.parallelize(rows, 4 * CORE_COUNT), len(rows), item_count)
        wrappers[sample_fraction] = row_matrix._java_matrix_wrapper
        wrappers[sample_fraction]._java_model.rows().cache().count()

    def count_similarities(sample_fraction):
        return wrappers[sample_fraction]._java_model.columnSimilarities().entries().count()

    return {"seconds": extrapolate_seconds(count_similarities, fraction)}


def run_sweep(data_path, ranks, regs):
    """Time one trial per rank, and count it once per value of `regs`, which does not change its cost."""
    training_pairs = start_spark(**PEER_PROPERTIES).read.parquet(data_path).sample(0.64, seed=0).cache()
    test_users = training_pairs.select("user").distinct().limit(20_000).cache()

    def run_trials():
        for rank in ranks:
            _create_estimator(rank, implicit=True).fit(training_pairs).recommendForUserSubset(test_users, 10).toArrow()

    return {"seconds": measure_seconds(test_users.count) + len(regs) * measure_seconds(run_trials)}


def _create_estimator(rank, implicit):
    estimator = ALS(rank=rank, regParam=REG_BY_NU[1], alpha=ALPHA, implicitPrefs=implicit, ratingCol="value")
    return estimator.setMaxIter(PEER_ITERATIONS).setNumBlocks(MLLIB_BLOCKS)


def _build_sample_filter(column, fraction):
    return F.pmod(F.xxhash64(column), F.lit(100_000)) < 100_000 * fraction
