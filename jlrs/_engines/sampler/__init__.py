"""The engine behind `prior="auto"`: a blocked Gibbs sampler. docs/priors.md states its model."""
