"""Loss, measurements, structure and data together: an objective that solvers and inference can use."""
