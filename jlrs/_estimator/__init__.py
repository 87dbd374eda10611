"""`fit` and its result. Users' input is checked here, once."""
