"""Checking gradients, and naming what is wrong with them.

handwritten/  `verify`, `verify_update` and `verify_layer`, for backprop written by hand
autodiff/     `gradcheck`, for the rules of ops
repair/       the search for the small edit that mends a line
own_engine/   `verify_engine`, for an autograd class of one's own
common/       what both use
"""

from tinygrad_mlp.check.autodiff.gradcheck import gradcheck
from tinygrad_mlp.check.common.report import Finding, Report
from tinygrad_mlp.check.handwritten.verify import verify, verify_layer, verify_update
from tinygrad_mlp.check.own_engine.verify import verify_engine

__all__ = [
    "Finding",
    "Report",
    "gradcheck",
    "verify",
    "verify_engine",
    "verify_layer",
    "verify_update",
]
