"""The Result: every figure of a job, and no rows. All outputs are derived from it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from binned_monitor.core.errors import MonitorError
from binned_monitor.report.findings import Findings
from binned_monitor.report.modelop import build_modelop_dict
from binned_monitor.report.tables import build_alert_records, build_dataframes, build_long_table


class Result:
    """What calculate_binned_metrics returns. A notebook shows it as the report.

    Attributes:
        status: "degraded", "unknown", "warning" or "ok".
        summary: the verdict in a few sentences.
        recommended_action: what to do about a degradation or a data alert, or None.
        alerts: a dict for each alert, the open ones first.
        notes: what was assumed, dropped or skipped.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.status: str = findings.verdict["status"]
        self.summary: str = findings.verdict["summary"]
        self.recommended_action: str | None = findings.verdict["recommended_action"]
        self.alerts = build_alert_records(findings)
        self.notes = list(findings.notes)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each frequency, bin, segment and series."""
        return build_long_table(self._findings)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table of to_modelop() by its key, such as "measures" or "remedies", as an untruncated DataFrame."""
        return build_dataframes(self._findings)

    def to_modelop(self) -> dict[str, Any]:
        """Return the dict that metrics() yields."""
        return build_modelop_dict(self._findings)

    def to_html(self) -> str:
        """Return the report, as one page that loads nothing. It needs the extra `report`."""
        from binned_monitor.report.html.page import render_page

        return render_page(self._findings)

    def plot(
        self, series: str | Sequence[str] | None = None, frequency: str | None = None, by: str | None = None
    ) -> Any:
        """Return a matplotlib Figure of timelines with intervals, the reference and alerts. It needs the extra `plot`.

        Args:
            series: the name of a series, such as "SEN", or several. By default, every series of `measures`.
            frequency: one of BINS_TO_CALC. By default, all of them.
            by: one of SEGMENT_COLUMNS, to draw a line for each of its segments.
        """
        from binned_monitor.report.plot import plot_timelines

        return plot_timelines(self._findings, series, frequency, by)

    def _repr_html_(self) -> str | None:
        from binned_monitor.report.html.page import render_frame

        try:
            return render_frame(self._findings)
        except MonitorError:
            return None  # Without the extra `report`, a notebook shows __repr__.

    def __repr__(self) -> str:
        return f"<Result {self.status}: {self.summary}>"
