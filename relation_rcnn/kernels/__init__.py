"""Private PyTorch operators, each with the plain path that runs where it is missing.

They lie below `layers` so that a relation module is fast when it is called alone.
"""
