"""Scoring a detector on a dataset, and the reports."""
