"""Findings, the report, and a comparison as text and as a page."""

from .finding import Finding
from .report import Report

__all__ = ["Finding", "Report"]
