"""The files that an evaluation leaves."""

from .plots import reports_in, write_reports

__all__ = ["reports_in", "write_reports"]
