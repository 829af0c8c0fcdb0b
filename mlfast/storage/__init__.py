"""Saving and loading, in a format that holds data and no code."""

from mlfast.storage.files import load, save

__all__ = ["load", "save"]
