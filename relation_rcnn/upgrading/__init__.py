"""Fitting the learned parts to a frozen detector."""
