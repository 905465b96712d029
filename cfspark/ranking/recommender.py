"""The only code that assembles a list: retrieve, compute features, rank, apply the rules, explain."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from cfspark.config import Lists
from cfspark.data.interactions import Interactions, PairTimes, convert_interactions
from cfspark.kernels import Array
from cfspark.kernels.arrays import explode_lists, lookup_indices, to_matrix, to_struct_list_array
from cfspark.kernels.candidates import merge_rows, select_top_k
from cfspark.kernels.heap import TopK
from cfspark.kernels.topn import RankedLists
from cfspark.ranking.base import SOURCE_NAMES, Candidates, ExplainableSource, ItemIndex, QueryBatch
from cfspark.ranking.explanations import Explainer
from cfspark.ranking.exploration import Explorer
from cfspark.ranking.features import Features
from cfspark.ranking.rules import apply_rules, find_allowed_items, find_blocked_items
from cfspark.ranking.sources import create_empty_top_k
from cfspark.ranking.strategies import STRATEGIES, ModelInputs, count_candidates, select_strategy_name
from cfspark.schemas.base import Record

RETRIEVAL_BATCH_CANDIDATES = 1 << 23  # large, because each search first prepares the item factors
RANKER_BATCH_CANDIDATES = 1 << 16  # small, so that the features stay in the CPU cache
OUTPUT_BATCH_CANDIDATES = 1 << 18
FALLBACK_SOURCE = SOURCE_NAMES.index("popular")
EXPLORE_SOURCE = SOURCE_NAMES.index("explore")


class Recommender:
    """Makes lists from a fitted model, without Spark.

    Args:
        settings: The length of the lists and their rules.
        tables: `catalogue`, and those that `get_model_table_names` lists. For `neighbours`, see `group_neighbours`.
        records: The fitted model's records.
        strategy_name: A key of `STRATEGIES`. By default `settings` and `records` select it.
        max_bytes: Model arrays above this size are memory-mapped.
        market: Only items of this market, and items without markets, are eligible.
        seed: Seeds the exploration, together with each query's id.
    """

    def __init__(
        self,
        settings: Lists,
        tables: Mapping[str, pa.Table],
        records: Mapping[str, Record],
        strategy_name: str | None = None,
        max_bytes: float = math.inf,
        *,
        market: str | None = None,
        seed: int = 0,
    ) -> None:
        self.settings = settings
        items = ItemIndex.from_catalogue(tables["catalogue"])
        self.items = replace(items, eligible=find_allowed_items(items, settings) & items.find_market_items(market))
        self._market = market
        inputs = ModelInputs(settings, self.items, tables, records, max_bytes)
        self.strategy = STRATEGIES[strategy_name or select_strategy_name(settings, records)](inputs)
        self._explorer = Explorer(self.items, settings, inputs.unit_factors, seed) if settings.explore else None

    def copy_with_length(self, n: int) -> Recommender:
        """Return a recommender for lists of `n` items, which shares this one's model arrays."""
        recommender = object.__new__(Recommender)
        recommender.settings = self.settings.model_copy(update={"n": n})
        recommender.items, recommender.strategy = self.items, self.strategy
        recommender._market, recommender._explorer = self._market, self._explorer
        return recommender

    def build_queries(
        self,
        ids: pa.Array,
        interactions: Interactions,
        user_factors: pa.Table | None,
        attribute_vectors: Array | None = None,
    ) -> QueryBatch:
        """Return the query batch of the users `ids`.

        Args:
            ids: Distinct user ids.
            interactions: Their pairs, with indices into `ids` and `self.items`.
            user_factors: Rows of (id, factors); a user without one has a zero vector. With None, each user's vector
                is folded in from their history.
            attribute_vectors: For a fold-in, the mean user vector of each attribute that these users have.
        """
        queries = QueryBatch.from_interactions(ids, interactions, len(self.items))
        source = self.strategy.factor_source
        if source is None:
            return queries
        if user_factors is None:
            return replace(queries, vectors=source.fold_in(queries.history, attribute_vectors))
        if not source.has_factors.any():
            user_factors = user_factors.slice(0, 0)
        return replace(queries, vectors=align_vectors(ids, user_factors, source.vector_size))

    def read_queries(self, ids: pa.Array, interactions: pa.Table, user_factors: pa.Table | None) -> QueryBatch:
        """Like `build_queries`, from rows of the `interactions` table. Rows of other users are ignored."""
        user_indices = lookup_indices(interactions["user"], ids)
        return self.build_queries(ids, convert_interactions(interactions, user_indices, self.items.ids), user_factors)

    def recommend(self, queries: QueryBatch) -> Iterator[pa.RecordBatch]:
        """Yield one row per user, in order: `user`, and `recommendations`, best first.

        A recommendation is a struct of `item`, `score` and `source` (an index into `SOURCE_NAMES`). `lists.explain`
        adds `because`, and `lists.explore` adds `probability`, which is null unless the item was drawn.
        """
        ranked_source = np.int8(SOURCE_NAMES.index(self.strategy.name))
        is_filled = queries.is_default or not self.strategy.is_history_only
        fallback = self._fallback if is_filled else create_empty_top_k(1)
        for batch, retrieved in self._retrieve_candidates(queries):
            ranked = self._rank_candidates(batch, retrieved)
            lists = apply_rules(ranked, batch, fallback, self.items, self.settings)
            probabilities = None
            if self._explorer and not queries.is_default:
                lists, probabilities = self._explorer.draw_items(lists, batch)
            valid_mask = lists.valid_mask
            is_ranked = np.arange(valid_mask.shape[1]) < lists.ranked_counts[:, None]
            if self.strategy.name in ("ranker", "trending"):
                has_vector = batch.vectors is not None and batch.vectors.any(axis=1)
                is_ranked[(np.diff(batch.history.indptr) == 0) & np.logical_not(has_vector)] = False
            fields = {
                "item": self.items.ids.take(lists.items[valid_mask]),
                "score": lists.scores[valid_mask],
                "source": np.where(is_ranked[valid_mask], ranked_source, np.int8(FALLBACK_SOURCE)),
            }
            if self.settings.explain:
                fields["because"] = self._explain_lists(batch, retrieved, lists)
            if probabilities is not None:
                is_drawn = probabilities[valid_mask] > 0
                fields["source"][is_drawn] = EXPLORE_SOURCE
                fields["probability"] = pa.array(probabilities[valid_mask], mask=~is_drawn)
            recommendations = to_struct_list_array(np.append(0, np.cumsum(lists.lengths)), **fields)
            yield pa.record_batch({"user": batch.ids, "recommendations": recommendations})

    def compute_features(self, queries: QueryBatch) -> Iterator[tuple[Candidates, Features]]:
        """Yield the candidates of consecutive users with their named features: the ranker's training rows."""
        feature_builder = self.strategy.feature_builder
        assert feature_builder is not None
        for batch, retrieved in self._retrieve_candidates(queries):
            candidates = self._merge_candidates(retrieved)
            yield candidates, feature_builder.compute_features(batch, candidates)

    def build_empty_query(self) -> QueryBatch:
        """Return the query of one user without history, whose list is `popular`."""
        indices, values = np.empty(0, np.int32), np.empty(0, np.float32)
        times = PairTimes(values, values, values, values)
        query = self.build_queries(pa.array([0]), Interactions(indices, indices, values, values > 0, times), None)
        return replace(query, is_default=True)

    @cached_property
    def _candidate_counts(self) -> list[int]:
        count = count_candidates(self.settings)
        return [min(max(retrieval.min_count, count), len(self.items)) for retrieval in self.strategy.retrievals]

    @cached_property
    def _candidates_per_user(self) -> int:
        return max(sum(self._candidate_counts), min(self.settings.n, len(self.items)))

    @cached_property
    def _fallback(self) -> TopK:
        """All eligible items in the order for an empty history. Those that the ranker does not score have score 0."""
        ranking = self.strategy.fallback.ranking
        if self.strategy.feature_builder is None:
            return ranking
        ((query, retrieved),) = self._retrieve_candidates(self.build_empty_query())
        ranked = self._rank_candidates(query, retrieved)
        items = np.append(ranked.items, ranking.items[~np.isin(ranking.items, ranked.items)])
        return TopK(ranking.indptr, items, np.pad(ranked.scores, (0, len(items) - len(ranked.items))))

    @cached_property
    def _explainer(self) -> Explainer:
        source = self.strategy.factor_source
        is_blocked = find_blocked_items(self.items, self.settings) | ~self.items.find_market_items(self._market)
        return Explainer(self.items.ids, is_blocked, self.settings.explain, source.vector_size if source else 1)

    def _retrieve_candidates(self, queries: QueryBatch) -> Iterator[tuple[QueryBatch, list[TopK]]]:
        """Yield consecutive users with each source's candidates for them."""
        batch_candidates = RANKER_BATCH_CANDIDATES if self.strategy.feature_builder else OUTPUT_BATCH_CANDIDATES
        for _, retrieval_batch in queries.iterate_slices(RETRIEVAL_BATCH_CANDIDATES // self._candidates_per_user + 1):
            retrieved = [
                retrieval.source.retrieve_candidates(retrieval_batch, count)
                for retrieval, count in zip(self.strategy.retrievals, self._candidate_counts, strict=True)
            ]
            for rows, batch in retrieval_batch.iterate_slices(batch_candidates // self._candidates_per_user + 1):
                yield batch, [_slice_top_k(top_k, rows) for top_k in retrieved]

    def _merge_candidates(self, retrieved: list[TopK]) -> Candidates:
        indptr, items, positions = merge_rows(retrieved, len(self.items))
        return Candidates(indptr, items, retrieved, positions)

    def _rank_candidates(self, queries: QueryBatch, retrieved: list[TopK]) -> TopK:
        ranker = self.strategy.ranker
        if ranker is None:
            return retrieved[0] if retrieved else create_empty_top_k(len(queries))
        candidates = self._merge_candidates(retrieved)
        scores = ranker.predict_scores(candidates, ranker.compute_features(queries, candidates))
        count = self._candidates_per_user if self.settings.max_per_group else min(self.settings.n, len(self.items))
        return select_top_k(candidates.indptr, candidates.items, scores, count)

    def _explain_lists(self, queries: QueryBatch, retrieved: list[TopK], lists: RankedLists) -> pa.Array:
        ranker = self.strategy.ranker
        weights: Array = ranker.compute_source_weights(retrieved) if ranker else np.ones((len(retrieved), len(queries)))
        sources: list[tuple[ExplainableSource, Array]] = [
            (retrieval.source, source_weights)
            for retrieval, source_weights in zip(self.strategy.retrievals, weights, strict=True)
            if isinstance(retrieval.source, ExplainableSource)
        ]
        return self._explainer.explain_lists(queries.history, lists, sources)


def align_vectors(ids: pa.Array, factors: pa.Table, vector_size: int) -> Array:
    """Return the vector of each of `ids` from rows of (id, factors). It is zero for an id without a row."""
    vectors = np.zeros((len(ids), vector_size), np.float32)
    indices = lookup_indices(factors["id"], ids)
    for batch in factors.to_batches():
        rows, indices = indices[: len(batch)], indices[len(batch) :]
        vectors[rows[rows >= 0]] = to_matrix(batch["factors"], vector_size)[rows >= 0]
    return vectors


def flatten_lists(batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Convert one or more batches of `Recommender.recommend` to rows of (user, item, rank, score, source, ...)."""
    rows = explode_lists(pa.Table.from_batches(batches))
    return rows.set_column(rows.column_names.index("source"), "source", pa.array(SOURCE_NAMES).take(rows["source"]))


def _slice_top_k(top_k: TopK, rows: slice) -> TopK:
    indptr = top_k.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return TopK(indptr - indptr[0], top_k.items[entries], top_k.scores[entries])
