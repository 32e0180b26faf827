"""Checking gradients, and naming what is wrong with them.

handwritten/  `verify` and `verify_update`, for backprop written by hand
autodiff/     `gradcheck`, for the rules of ops
common/       what both use
"""

from tinygrad_mlp.check.autodiff.gradcheck import gradcheck
from tinygrad_mlp.check.common.report import Finding, Report
from tinygrad_mlp.check.handwritten.verify import verify, verify_update

__all__ = ["Finding", "Report", "gradcheck", "verify", "verify_update"]
