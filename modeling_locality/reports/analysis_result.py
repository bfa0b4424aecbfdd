"""The result objects that `analyze` returns."""

import dataclasses
import html
import os
from pathlib import Path
from typing import Self

from ..analysis.findings import Finding, headline, verdict
from ..analysis.result import Analysis
from ..core.files import REPORT_FILE
from ..core.output_folder import OutputFolder
from .formatting import html_table


class AnalysisResult(Analysis):
    """One model's analysis. `to_dict()` returns the figures, and `save(folder)` writes the report."""

    @classmethod
    def of(cls, analysis: Analysis) -> Self:
        return cls(**{field.name: getattr(analysis, field.name) for field in dataclasses.fields(analysis)})

    @property
    def verdict(self) -> list[Finding]:
        """What the figures mean for dense tasks: findings with a `title`, a `text` and a `command` to try."""
        return verdict(self)

    def save(self, folder: str | os.PathLike) -> Path:
        """Write `report.html`, `metrics.json`, `heads.csv` and the plots. Return the report's path."""
        return AnalysisResults([self]).save(folder)

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"AnalysisResult({self.name!r}, {summary['num_images']} images, min_mad={summary['min_mad']:.4f}, "
            f"max_outlier_fraction={summary['max_outlier_fraction']:.4f})"
        )

    def _repr_html_(self) -> str:
        table = html_table(("Figure", "Value"), headline(self).items(), self.name)
        for title, text, command in self.verdict:
            table += f"<p><b>{html.escape(title)}.</b> {html.escape(text)} <code>{html.escape(command)}</code></p>"
        return table


class AnalysisResults(list[AnalysisResult]):
    """One result per model, on the same images."""

    def save(self, folder: str | os.PathLike) -> Path:
        """Write one report on all the models, and return its path."""
        from .analysis_page import write_report  # matplotlib is slow to import

        output = OutputFolder(folder)
        with output.writing("the report") as stage:
            write_report(self, stage)
        return output.path / REPORT_FILE

    def _repr_html_(self) -> str:
        return html_table(("Model", *headline(self[0])), [(each.name, *headline(each).values()) for each in self])
