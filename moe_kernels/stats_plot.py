"""The figure of `RoutingStats.plot`."""

import math

from moe_kernels.stats import LayerCounts

try:
    from matplotlib import colormaps
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError("RoutingStats.plot needs matplotlib: install it, or moe_kernels' extra 'plot'") from error


def draw(layers: dict[str, LayerCounts]) -> Figure:
    figure = Figure(figsize=(14, 3.5 + 0.18 * len(layers)), layout="constrained")
    load_axes, rate_axes, position_axes = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    rows = range(len(layers))

    loads = [layer.relative_load() for layer in layers.values()]
    width, peak = max(map(len, loads)), max(map(max, loads))
    padded = [load + [math.nan] * (width - len(load)) for load in loads]
    scale = TwoSlopeNorm(vmin=0, vcenter=1, vmax=max(peak, 2))
    figure.colorbar(load_axes.imshow(padded, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="nearest"))
    load_axes.set(title="Load over the mean", xlabel="expert", yticks=rows, yticklabels=list(layers))
    load_axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    rates = [layer.rates() for layer in layers.values()]
    for name in ("entropy", "repeat_rate", "drop_rate", "reroute_rate"):
        rate_axes.plot([values[name] for values in rates], rows, "o-", label=name.replace("_", " "))
    rate_axes.set(title="Rates by layer", xlim=(-0.03, 1.03), ylim=load_axes.get_ylim(), yticks=rows, yticklabels=[])
    rate_axes.legend()

    for row, layer in enumerate(layers.values()):
        drops = layer.drop_rates()
        middles = [(part + 0.5) / len(drops) for part in range(len(drops))]
        position_axes.plot(middles, drops, "o-", color=colormaps["viridis"](row / len(layers)))
    position_axes.set(title="Drop rate (later layers lighter)", xlabel="position in the sequence", xlim=(0, 1))
    position_axes.set_ylim(0, max(position_axes.get_ylim()[1], 0.01))
    position_axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
