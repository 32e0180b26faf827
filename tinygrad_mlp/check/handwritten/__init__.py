"""`verify`, `verify_update` and `verify_layer`. Best read in this order:

verify.py     the whole procedure, on one page
subject.py    calling the user's functions; update.py for a step, layer.py for one layer
discovery.py  what the weights are, and where their gradients go; with the help of calling.py,
              weights.py and matching.py
truth.py      the true gradient, from autodiff or else from finite differences
guards.py     the loss without the 1e-9 of `np.log(p + 1e-9)`
comparing.py  whether the two gradients agree, up to rounding
mending.py    if not, the judges for the repair search
diagnosis.py  the findings
replay/       the loss recorded and read as a network, which tells rounding from a mistake
"""
