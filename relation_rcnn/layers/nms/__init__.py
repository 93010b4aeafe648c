"""Removing duplicates: the paper's network, the default one, their targets, and Soft-NMS."""
