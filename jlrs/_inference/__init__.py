"""Covariances and intervals of functions of the fitted parameters."""
