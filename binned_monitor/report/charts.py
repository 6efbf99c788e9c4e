"""A series over time as a chart of plain data, which the report draws as SVG and Result.plot with matplotlib."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, Optional, Sequence, Tuple

import numpy as np
from numpy.typing import ArrayLike

from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import MONTH_NAMES, Calendar
from binned_monitor.evaluate.bins import OK, PARTIAL, PENDING, SeriesGrid
from binned_monitor.report.findings import Findings, Period, ReportedAlert, Series, Timeline
from binned_monitor.report.text import format_bin_names, format_period

MAX_NUMBER_STEPS, MAX_TIME_TICKS, AXIS_MARGIN = 5, 7, 1 / 16
CHARACTER_WIDTH, LABEL_GAP = 7, 6  # in pixels
# For each unit of numpy's datetime64, the format of a tick's label and the steps between ticks.
TIME_STEPS: dict[str, tuple[str, tuple[int, ...]]] = {
    "s": ("{time:%H:%M:%S}", (1, 5, 15, 30)),
    "m": ("{time.day} {month} {time:%H:%M}", (1, 2, 5, 15, 30, 60, 120, 180, 360, 720)),
    "D": ("{time.day} {month} {time.year}", (1, 2, 4, 7, 14, 21)),
    "M": ("{month} {time.year}", (1, 2, 3, 4, 6, 12, 24, 60, 120, 240, 600, 1200, 4800, 24000)),
}
PERIOD_LABELS = {
    "reference": "Reference period",
    "excluded": "Excluded from the reference",
    "open": "Open alert",
    "closed": "Closed alert",
    "pending": "Labels pending",
}
MIN_ALERT_BINS, MIN_SEGMENT_BINS, MAX_SPARSE_BINS = 3, 12, 64
# The proportion of the intervals' ends that may run off the scale on each side.
CLIPPED_PROPORTION = 0.02
REFERENCE_LEVEL = "Reference level"
# The kinds of alert whose reference is a fixed bound, and not a value that the series once had.
BOUND_LABELS = {"limit": "Limit", "drift": "Bound"}


class Pen(NamedTuple):
    """How a layer is drawn. Each field is a class of style.css."""

    shape: str  # line, area, dot, ring or square
    color: str
    dash: str = "solid"
    width: str = "regular"


VALUE_LINE, SECOND_LINE = Pen("line", "first"), Pen("line", "second", "dashed", "thick")
REFERENCE_LINE, DOTTED_LINE = Pen("line", "ink", "dashed", "thin"), Pen("line", "grey", "dotted")
OUTLINE, BAR, DOT = Pen("line", "ink"), Pen("area", "middle"), Pen("dot", "first")
LEVEL_PENS = {REFERENCE_LEVEL: REFERENCE_LINE, "Target": Pen("line", "grey", width="thin")}
BOUND_LINE, ALERT_LINE = Pen("line", "red", "dashdot"), Pen("line", "red", width="thick")

Levels = Sequence[Tuple[str, Optional[float]]]  # horizontal lines, each with its label and its value


class Layer(NamedTuple):
    """Points that are drawn with one pen. A NaN in y interrupts a line or an area."""

    pen: Pen
    x: ArrayLike
    y: ArrayLike
    label: str = ""  # in the legend
    bottom: ArrayLike = 0  # of an area


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]  # labels by value, in ascending order
    title: str = ""
    is_logarithmic: bool = False

    def normalize(self, values: ArrayLike) -> Array:
        """Return the position of values along the axis, from 0 to 1."""
        low, high, clipped = self.low, self.high, np.asarray(values, float).clip(self.low, self.high)
        return np.log(clipped / low) / np.log(high / low) if self.is_logarithmic else (clipped - low) / (high - low)

    def fit_ticks(self, width: int) -> Iterator[tuple[float, str]]:
        """Yield the value and label of the last tick, and of as many more as fit in width pixels."""
        label_width, previous = max(map(len, self.ticks.values()), default=0) * CHARACTER_WIDTH + LABEL_GAP, math.inf
        for value, label in reversed(self.ticks.items()):
            if previous - self.normalize(value) >= label_width / width:
                previous = float(self.normalize(value))
                yield value, label


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    layers: Sequence[Layer]
    size: str = "half"  # full or half of the page's width, or square
    periods: Sequence[Period] = ()
    tooltips: Sequence[tuple[float, float, str]] = ()  # each with its left and right position, from 0 to 1
    notes: Sequence[str] = ()

    @property
    def visible_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if np.isfinite(np.add(layer.x, layer.y)).any()]


def build_steps(pen: Pen, edges: Array, heights: Array, label: str, bottoms: Array | None = None) -> Layer:
    """Return the layer with pen and label that has heights, and bottoms or else 0, over the bins between edges."""
    bottom = 0 if bottoms is None else np.repeat(bottoms, 2)
    return Layer(pen, np.repeat(edges, 2)[1:-1], np.repeat(heights, 2), label, bottom)


def compute_extent(*arrays: ArrayLike) -> tuple[float, float]:
    """Return the minimum and maximum of the finite values in arrays, widened if they are equal."""
    values = np.concatenate([np.asarray(array, float).ravel() for array in arrays])
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    if high - low > 1e-12 * abs(high):
        return low, high
    return (low - abs(low) / 10, high + abs(high) / 10) if low else (0.0, 1.0)


def build_number_axis(*arrays: ArrayLike, title: str = "") -> Axis:
    """Return an axis with round ticks that includes the values of arrays, with a margin unless it starts at zero."""
    low, high = compute_extent(*arrays)
    min_step, margin = (high - low) / MAX_NUMBER_STEPS, (high - low) * AXIS_MARGIN
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    low, high = low and low - margin, high + margin
    values = np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step
    exponent = math.floor(math.log10(step) + 1e-9)
    specifier = f",.{max(-exponent, 0)}f" if -6 < exponent < 7 else ".10g"
    return Axis(low, high, {value: format(value, specifier) for value in values.tolist()}, title)


def build_probability_axis(*arrays: ArrayLike, title: str = "") -> Axis:
    """Return an axis for the values in arrays. It is logarithmic for probabilities whose median is relatively small."""
    values = np.concatenate(arrays)
    positive = values[values > 0]
    if not len(positive) or values.min() < 0 or values.max() > 1 or np.median(positive) > positive.max() / 4:
        return build_number_axis(0, values, title=title)
    low, high = 0.8 * max(positive.min(), 1e-6 * positive.max()), 1.25 * positive.max()
    ticks = [factor * 10.0**power for power in range(math.floor(math.log10(low)), 1) for factor in (1, 3)]
    return Axis(low, high, {tick: f"{tick:g}" for tick in ticks if low <= tick <= high}, title, True)


def build_time_axis(start: int, end: int) -> Axis:
    """Return an axis from the time start to end, with ticks at round times."""
    for unit, (template, steps) in TIME_STEPS.items():
        before, last = np.array([start - 1, end - 1], "M8[us]").astype(f"M8[{unit}]").astype(np.int64).tolist()
        for step in steps:
            if len(counts := range((before // step + 1) * step, last + 1, step)) <= MAX_TIME_TICKS:
                times = np.array(counts, f"M8[{unit}]").astype("M8[us]")
                labels = [template.format(time=time, month=MONTH_NAMES[time.month - 1][:3]) for time in times.tolist()]
                return Axis(start, end, dict(zip(times.astype(np.int64).tolist(), labels)))
    return Axis(start, end, {})


class Curve(NamedTuple):
    """One series for one segment. Each array has an entry for each charted bin."""

    calendar: Calendar
    bins: Array  # indices into calendar
    edges: Array  # of those bins, clipped to the months that have rows
    figures: SeriesGrid
    line: Array  # the values, without those of bins that lack most of their rows or labels
    levels: list[Layer]
    periods: list[Period]
    interval_label: str
    label: str = "Value"

    @property
    def midpoints(self) -> Array:
        return (self.edges[:-1] + self.edges[1:]) / 2


def build_curve(findings: Findings, series: Series, timeline: Timeline | None = None, group: int = 0) -> Curve:
    """Return the curve of series for group in findings, in the bins of timeline or else in the primary ones."""
    timeline = timeline or findings.primary
    levels = [(REFERENCE_LEVEL, series.reference[group]), ("Target", series.target), *([] if group else series.bounds)]
    alerts = findings.find_alerts(series.name, findings.groups[group].name)
    grid = SeriesGrid(*(array[group:] for array in timeline.grids[series.name]))
    curve = build_grid_curve(findings, timeline.calendar, grid, alerts, levels)
    if timeline is findings.primary:
        return curve
    # Bounds hold for primary bins only, as do all levels of a count or sum.
    return curve._replace(levels=[line for line in curve.levels if line.pen != BOUND_LINE and not series.info.is_total])


def build_grid_curve(
    findings: Findings, calendar: Calendar, grid: SeriesGrid, alerts: Sequence[ReportedAlert] = (), levels: Levels = ()
) -> Curve:
    """Return the first line of grid in the bins of calendar, with alerts, levels and the reference of findings."""
    bins = _find_charted_bins(findings, calendar)
    months = np.array(findings.chart_span, "M8[us]").astype("M8[M]") + np.array([0, 1], "m8[M]")
    edges = calendar.edges[bins[0] : bins[-1] + 2].clip(*months.astype("M8[us]").astype(np.int64))
    figures = SeriesGrid(*(array[0, bins] for array in grid))

    complete_counts = figures.n[(figures.status == OK) & np.isfinite(figures.n)]
    is_sparse = figures.n < (np.median(complete_counts) / 2 if len(complete_counts) else 0)
    judged_through = np.datetime64(findings.verdict["judged_through"] or "0001-01-01", "us").astype(np.int64)
    is_pending = (figures.status == PENDING) & (is_sparse | ((edges[:-1] + edges[1:]) / 2 > judged_through))
    line = np.where(is_pending | (is_sparse & (figures.status == PARTIAL)), np.nan, figures.value)

    periods, layers = list(findings.reference_periods), list(_iter_levels(levels, alerts, edges[[0, -1]]))
    # Closed alerts are painted last, so that an open one cannot hide them.
    for alert in sorted(alerts, key=lambda alert: not alert.is_open):
        start, end = findings.primary.calendar.edges[[alert.dates.since, alert.dates.last + 1]]
        periods.append(Period("open", start, edges[-1]) if alert.is_open else Period("closed", start, end))
        if alert.is_open and alert.value is not None:
            layers.append(Layer(ALERT_LINE, [start, end], [alert.value] * 2, "Level during the alert"))
    periods += [Period("pending", edges[start], edges[end]) for start, end in find_runs(is_pending)]
    return Curve(calendar, bins, edges, figures, line, layers, periods, findings.interval_label)


def _iter_levels(levels: Levels, alerts: Sequence[ReportedAlert], span: Array) -> Iterator[Layer]:
    """Yield a line over span for each distinct level of levels and alerts, with at most one reference level."""
    # A subgroup or a new segment has no reference value, and its alert holds the baseline that was used.
    candidates = [*levels, *((BOUND_LABELS.get(alert.kind, REFERENCE_LEVEL), alert.reference) for alert in alerts)]
    labels = set()
    for label, value in dict.fromkeys(candidates):
        if value is not None and np.isfinite(value) and not (label == REFERENCE_LEVEL and label in labels):
            labels.add(label)
            yield Layer(LEVEL_PENS.get(label, BOUND_LINE), span, [value, value], label)


def build_alert_curve(findings: Findings, alert: ReportedAlert) -> Curve:
    """Return the curve of the series and segment of alert, in the bins that show it best."""
    primary, alerts = findings.primary, findings.find_alerts(alert.series, alert.segment)
    if alert.grid:
        return build_grid_curve(findings, primary.calendar, alert.grid, alerts)
    series, coarse = findings.series[alert.series], choose_segment_timeline(findings)
    min_duration = min(np.ptp(primary.calendar.edges[[other.dates.since, other.dates.last + 1]]) for other in alerts)
    # Coarser bins would hide a brief alert, and change the level of a count or sum.
    is_long = min_duration >= MIN_ALERT_BINS * np.diff(coarse.calendar.edges).max()
    is_coarse = is_long and series.name in coarse.grids and not series.info.is_total
    return build_curve(findings, series, coarse if is_coarse else primary, alert.group or 0)


def choose_segment_timeline(findings: Findings) -> Timeline:
    """Return the first timeline of findings with a moderate number of bins, which suits series that have few rows."""
    for timeline in findings.timelines:
        if MIN_SEGMENT_BINS <= len(_find_charted_bins(findings, timeline.calendar)) <= MAX_SPARSE_BINS:
            return timeline
    return findings.primary


def _find_charted_bins(findings: Findings, calendar: Calendar) -> Array:
    first, last = calendar.find_bins(np.array(findings.chart_span))
    return np.arange(first, last + 1)


def find_runs(mask: Array) -> Array:
    """Return a row with the start and the exclusive end of each run of True in mask."""
    return np.flatnonzero(np.diff(np.concatenate([[False], mask, [False]]))).reshape(-1, 2)


def build_value_axis(*curves: Curve) -> Axis:
    """Return a y axis for curves. It is stretched at most twofold for partial bins with few rows and naive answers."""
    required, optional = [], []
    for curve in curves:
        value, _, low, high, naive, status = curve.figures
        is_drawn = np.isfinite(curve.line if np.isfinite(curve.line).any() else value)
        ends = np.sort(np.append(low, high)[np.tile(is_drawn & np.isfinite(low + high), 2)])
        clipped = int(CLIPPED_PROPORTION * len(ends))
        required += [value[is_drawn], ends[clipped : len(ends) - clipped], *(level.y for level in curve.levels)]
        optional += [value[status == PARTIAL], naive[is_drawn & (naive != 0) & (naive != 1)]]
    max_range = 2 * np.ptp(compute_extent(*required))
    fitting = [values for values in optional if np.ptp(compute_extent(*required, values)) <= max_range]
    return build_number_axis(*required, *fitting)


def build_line(curve: Curve, pen: Pen) -> list[Layer]:
    """Return the line of curve in pen, with dots on all its points if they are few, and else on the isolated ones."""
    is_missing = np.isnan(np.pad(curve.line, 1, constant_values=np.nan))
    has_dot = (is_missing[:-2] & is_missing[2:]) | (len(curve.line) <= MAX_SPARSE_BINS)
    dots = Layer(Pen("dot", pen.color), curve.midpoints, np.where(has_dot, curve.line, np.nan))
    return [Layer(pen, curve.midpoints, curve.line, curve.label), dots]


def build_time_chart(curve: Curve, y: Axis) -> Chart:
    """Return the chart of curve on the axis y. Yearly bins are named at their midpoints."""
    x, (value, _, low, high, naive, status) = build_time_axis(*curve.edges[[0, -1]].tolist()), curve.figures
    if curve.calendar.frequency.period == "year":
        x = x._replace(ticks=dict(zip(curve.midpoints, format_bin_names(curve.calendar, curve.bins))))
    value, naive = (np.where((values >= y.low) & (values <= y.high), values, np.nan) for values in (value, naive))
    high = np.where(np.isnan(curve.line), np.nan, high)
    layers = [
        build_steps(Pen("area", "pale"), curve.edges, high, curve.interval_label, low),
        Layer(DOTTED_LINE, curve.midpoints, naive, "Naive answer"),
        *build_line(curve, VALUE_LINE),
        *curve.levels,
        Layer(Pen("square", "first"), curve.midpoints, np.where(status == PARTIAL, value, np.nan), "Partial bin"),
        Layer(Pen("ring", "grey"), curve.midpoints, np.where(status == PENDING, value, np.nan), "Pending bin"),
    ]
    periods = [period for period in curve.periods if x.normalize(period.end) > x.normalize(period.start)]
    return Chart(f"By {format_period(curve.calendar)}", x, y, layers, periods=periods)
