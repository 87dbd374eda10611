"""Data frames whose columns differ: a front end over the fit with learned priors. docs/tables.md has the model."""
