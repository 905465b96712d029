from cfspark.data import feedback
from cfspark.data.dataset import compute_weighted_value

NEGATIVE_TYPES = ["DisLike", " dis like ", "SKIPPED", "Return", "partial-refund", "remove_from_cart", "Order Cancelled"]
NEGATIVE_TYPES += ["thumbs_down", feedback.LOW_RATING]
POSITIVE_TYPES = ["like", "event", "add_to_cart", "return_visit", "skip_ad", "refundable"]


def test_negative_types_subtract_whatever_the_sign_of_the_value(spark):
    rows = [(name, value) for name in [*NEGATIVE_TYPES, *POSITIVE_TYPES, "Skip"] for value in (2.0, -2.0)]
    expected = [-2.0, -2.0] * len(NEGATIVE_TYPES) + [2.0, -2.0] * len(POSITIVE_TYPES) + [1.0, -1.0]
    events = spark.createDataFrame(rows, "type string, value double")
    assert [row[0] for row in events.select(compute_weighted_value({"SKIP": 0.5})).collect()] == expected


def test_type_weights_without_spark():
    assert {feedback.get_type_weight(name, {}) for name in NEGATIVE_TYPES} == {-1}
    assert {feedback.get_type_weight(name, {}) for name in POSITIVE_TYPES} == {1}
    assert feedback.format_type_weights({"skip", "play", "refund"}, {"Skip": 0}) == "play = 1, refund = -1, skip = 0"
