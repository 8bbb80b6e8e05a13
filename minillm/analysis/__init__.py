"""Experiments on a model. Each returns data and prints nothing."""

from minillm.analysis import retrieval

__all__ = ["retrieval"]
