"""Loss curves and heat maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_loss_curves(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Plot the loss after each iteration, with one line for each labelled curve."""
    figure = Figure((6.4, 3.2 if len(curves) == 1 else 4.4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, marker="o", markersize=3, label=label.replace("$", r"\$"))
    axes.set(xlabel="iteration", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    if len(curves) > 1:
        axes.legend(fontsize="x-small", ncols=2)
    return figure


def plot_heat_map(trials: pd.DataFrame, metric: str, lower_is_better: bool) -> Figure:
    """Plot the best `value` of `trials` for each `reg` and `rank`, titled with `metric`."""
    trials = trials.assign(reg=[float(f"{reg:.2g}") for reg in trials["reg"]])
    cells = trials.pivot_table("value", "reg", "rank", "min" if lower_is_better else "max")
    figure = Figure((6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(cells, cmap="viridis_r" if lower_is_better else "viridis", aspect="auto", origin="lower")
    axes.set_xticks(range(cells.shape[1]), map(str, cells.columns))
    axes.set_yticks(range(cells.shape[0]), [f"{reg:g}" for reg in cells.index])
    axes.set(xlabel="k", ylabel="λ", title=metric)
    text_style: dict[str, Any] = {
        "ha": "center",
        "va": "center",
        "fontsize": "small",
        "bbox": {"color": "white", "alpha": 0.7},
    }
    for (reg, rank), value in cells.stack().dropna().items():
        axes.text(cells.columns.get_loc(rank), cells.index.get_loc(reg), f"{value:.4f}", **text_style)
    figure.colorbar(image)
    return figure
