"""The sampler's sweep for a table, whose variables are monotone functions of a low-rank normal z. It is NumPy."""
