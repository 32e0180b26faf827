"""`verify` and `verify_update`. Best read in this order:

verify.py     the whole procedure, on one page
subject.py    calling the user's functions, and what they must promise
truth.py      the true gradient, from autodiff or else from finite differences
guards.py     the loss without the 1e-9 of `np.log(p + 1e-9)`
diagnosis.py  the search for the simplest explanation of a wrong gradient
replay/       the mistakes that must be planted in a backward pass to be recognized
"""
