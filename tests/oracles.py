"""Reference implementations on dense float64 arrays. NaN marks an absent cell."""

import numpy as np


def compute_row_reg(values, reg, nu=0, offset=0):
    """Return the L2 coefficient of each row of an implicit feedback matrix."""
    positive_counts = (np.nan_to_num(values) > 0).sum(axis=1)
    return reg * (positive_counts + offset * values.shape[1]) ** float(nu)


def solve_users(values, item_factors, alpha, reg, nu=0, offset=0):
    """Return the user factors that minimise the implicit loss for fixed `item_factors`."""
    strengths, identity = np.nan_to_num(values), np.eye(item_factors.shape[1])
    user_factors = []
    for row, row_reg in zip(strengths, compute_row_reg(values, reg, nu, offset), strict=True):
        confidences, preferences = 1 + alpha * np.abs(row), row > 0
        matrix = (item_factors.T * confidences) @ item_factors + row_reg * identity
        user_factors.append(np.linalg.solve(matrix, item_factors.T @ (confidences * preferences)))
    return np.array(user_factors)


def compute_implicit_loss(values, user_factors, item_factors, alpha, reg, nu=0, offset=0):
    """Return the loss of Hu, Koren and Volinsky, including the L2 penalty."""
    strengths = np.nan_to_num(values)
    errors = (strengths > 0) - user_factors @ item_factors.T
    user_penalty = compute_row_reg(values, reg, nu, offset) @ (user_factors**2).sum(axis=1)
    item_penalty = compute_row_reg(values.T, reg, nu, offset) @ (item_factors**2).sum(axis=1)
    return np.sum((1 + alpha * np.abs(strengths)) * errors**2) + user_penalty + item_penalty


def compute_similarities(values, centre, norms, shrinkage, min_support):
    """Return the items x items matrices of similarities and of supports."""
    is_observed = ~np.isnan(values)
    axis = {"user": 1, "item": 0}.get(centre)
    centred = np.nan_to_num(values if axis is None else values - np.nanmean(values, axis, keepdims=True))
    if centre == "all":
        centred = centred - centred.mean(axis=0)
    supports = is_observed.T.astype(int) @ is_observed
    similarities = np.zeros(supports.shape)
    for item, neighbour in np.argwhere(supports >= min_support):
        users = is_observed[:, item] & is_observed[:, neighbour] if norms == "shared" else slice(None)
        left, right, support = centred[users, item], centred[users, neighbour], supports[item, neighbour]
        if item != neighbour and left @ left > 1e-12 and right @ right > 1e-12:
            cosine = left @ right / np.sqrt((left @ left) * (right @ right))
            similarities[item, neighbour] = cosine * support / (support + shrinkage)
    return similarities, supports


def select_top_n(scores, allowed_mask, n):
    """Return the indices of each row's `n` highest allowed scores, with ties broken by the lower index."""
    return [
        sorted(np.flatnonzero(row_mask), key=lambda item: (-row_scores[item], item))[:n]
        for row_scores, row_mask in zip(scores, allowed_mask, strict=True)
    ]


def aggregate_events(events, settings, exclude, until_day, decay_day):
    """Return rows of (user, item, value, hidden, count, decayed count, first day, last day), one event at a time."""
    weights, pairs = {name.lower(): weight for name, weight in settings.weights.items()}, {}
    for event in events:
        day = event["time"] and event["time"].timestamp() / 86400
        if not day or day < until_day:
            event_type, value = event["type"].lower(), event["value"]
            default_value = -abs(value) if event_type in ("skip", "return") else value
            weighted = weights[event_type] * value if event_type in weights else default_value
            details = {"day": day, "age": until_day - day if day else 0, "type": event_type, "weighted": weighted}
            pairs.setdefault((event["user"], event["item"]), []).append(event | details)
    rows = []
    for pair, pair_events in sorted(pairs.items()):
        rules = [(exclude.get(event["type"], exclude.get("*", "all")), event["age"]) for event in pair_events]
        is_hidden = any(rule == "all" or (rule != "none" and age <= rule) for rule, age in rules)
        counted, value = [event for event in pair_events if event["age"] <= (settings.window_days or np.inf)], np.nan
        if settings.kind == "ratings":
            value = max(((e["day"] or 0, e["load"], e["value"]) for e in counted), default=[value])[-1]
        else:
            total = min(sum(event["weighted"] for event in counted), settings.cap or np.inf)
            counted = [event for event in counted if event["weighted"] > 0]
            if total > 0:
                age = max(min(event["age"] for event in counted) - (until_day - decay_day), 0)
                value = {"log": np.log1p(total), "linear": total, "binary": 1}[settings.scaling]
                value *= 0.5 ** (age / (settings.half_life_days or np.inf))
        days = [event["day"] for event in counted if event["day"]]
        decayed_count = sum(0.5 ** ((max(days) - day) / 60) for day in days)
        span = min(days, default=np.nan), max(days, default=np.nan)
        rows.append((*pair, value, is_hidden, len(counted), decayed_count, *span))
    return np.array(rows, float)
