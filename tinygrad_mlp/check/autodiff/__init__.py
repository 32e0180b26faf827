"""`gradcheck`: comparison.py holds autodiff to finite differences; gradcheck.py finds the op."""
