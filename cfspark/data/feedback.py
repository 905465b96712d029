"""Weights of event types. By default, negative feedback subtracts from a pair's weighted sum."""

import re
from collections.abc import Iterable, Mapping

LOW_RATING = "low rating"
# Matched against the lower-case letters of a type name. Valid in both Python and Java.
_OBJECT = "(order|item|product|line|track|song|video|cart|basket|wishlist|purchase|payment|sale|partial|full|user)?"
_ACTION = (
    "(dislike[ds]?|unliked?|skip(s|ped)?|return(s|ed)?|refund(s|ed)?|remov(e|es|ed|al)|cancel(s|l?ed|l?ations?)?"
    "|thumbs?down|downvoted?|notinterested|hide|chargeback|lowrating)"
)
NEGATIVE_TYPE_PATTERN = f"^{_OBJECT}{_ACTION}{_OBJECT}(from[a-z]+)?$"
# Rows of these types skip the regular expressions.
COMMON_POSITIVE_TYPES = "event", "view", "click", "play", "like", "purchase"


def is_negative_type(event_type: str) -> bool:
    """Return whether `event_type` names negative feedback, ignoring letter case, spacing and punctuation."""
    return re.match(NEGATIVE_TYPE_PATTERN, re.sub("[^a-z]", "", event_type.lower())) is not None


def get_type_weight(event_type: str, weights: Mapping[str, float]) -> float:
    """Return the weight of `event_type`: its entry in `weights`, else -1 for negative feedback, else 1."""
    default_weight = -1.0 if is_negative_type(event_type) else 1.0
    return {name.lower(): weight for name, weight in weights.items()}.get(event_type.lower(), default_weight)


def format_type_weights(event_types: Iterable[str], weights: Mapping[str, float]) -> str:
    """Return text such as `dislike = -1, play = 1` for `event_types` under the configured `weights`."""
    return ", ".join(f"{name} = {get_type_weight(name, weights):g}" for name in sorted(event_types))
