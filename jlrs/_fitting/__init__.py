"""From a problem to its estimate: preparation, stages, search, hyperparameters and one verdict."""
