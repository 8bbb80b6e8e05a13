"""Causal tracing (Meng et al. 2022): which states carry a fact, found by corrupting its subject and restoring them."""

from minillm.analysis.tracing.average import Average, trace_facts
from minillm.analysis.tracing.settings import KINDS, Settings
from minillm.analysis.tracing.single import Trace, trace

__all__ = ["KINDS", "Average", "Settings", "Trace", "trace", "trace_facts"]
