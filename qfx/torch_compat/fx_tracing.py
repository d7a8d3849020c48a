"""Inductor's tracer for replacement graphs. Importing this module imports Inductor."""

from torch._inductor.pattern_matcher import fwd_only as fwd_only
