"""Stored models: their format, safe loading, settings, and building a model from them."""
