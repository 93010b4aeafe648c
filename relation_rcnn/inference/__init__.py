"""Detecting: `Detector`, its two back ends, and the `predict` command's inputs and pictures."""
