"""Learned priors: variational EM over the rows of the embedding. docs/priors.md has the model."""
