"""Checking gradients, and naming what is wrong with them. Best read in this order:

handwritten.py  `verify` and `verify_update`: the whole procedure, on one page
subject.py      calling the user's functions safely
truth.py        the true gradient, from autodiff or else from finite differences
reference.py    when a claimed gradient counts as right
diagnosis.py    the search for the simplest explanation of a wrong one, among
patterns.py       the mistakes that show in the numbers alone, and
mistakes.py       those that must be planted in a replay of the backward pass
report.py       the result

Replays rest on tape.py, recording.py, activations.py and network.py: they turn a loss into layers.
autodiff.py has `gradcheck`, which holds autodiff itself to the measurements of differences.py.
"""

from tinygrad_mlp.check.autodiff import gradcheck
from tinygrad_mlp.check.handwritten import verify, verify_update
from tinygrad_mlp.check.report import Finding, Report

__all__ = ["Finding", "Report", "gradcheck", "verify", "verify_update"]
