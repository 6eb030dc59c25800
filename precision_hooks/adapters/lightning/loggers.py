"""Findings and curves, for the loggers of a Trainer or a Fabric. None of these calls is a collective."""

from collections.abc import Mapping
from typing import Any

from ...report import Finding
from ..callbacks import for_each_logger


def log_findings(loggers: list[Any], findings: Mapping[Finding, str], step: int) -> None:
    """Every logger gets a number for each rule; those that take text get the finding too."""

    def log(logger: Any) -> None:
        logger.log_metrics({f"precision_hooks/{f.rule}": float(max(1, len(f.names))) for f in findings}, step=step)
        writer: Any = getattr(logger, "experiment", None)
        if hasattr(writer, "add_text"):
            for finding, text in findings.items():
                writer.add_text(f"precision_hooks/{finding.rule}", f"```\n{text}\n```", step)
            writer.flush()

    for_each_logger(loggers, log)


def log_metrics(loggers: list[Any], values: Mapping[str, float], step: int) -> None:
    for_each_logger(loggers, lambda logger: logger.log_metrics(dict(values), step=step))
