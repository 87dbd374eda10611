"""`fit`, `Fit` and their kin. Each takes arguments through `_data`, `_model`, an engine and `_inference`."""
