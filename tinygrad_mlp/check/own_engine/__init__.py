"""Checking an autograd class that a learner wrote.

cases.py    the expressions to try, simplest first, and which mistake each one would expose
adapter.py  running an expression, with their class or with ours
trial.py    one expression, with their gradients beside ours
verify.py   `verify_engine`: the first expression that fails, and why
"""
