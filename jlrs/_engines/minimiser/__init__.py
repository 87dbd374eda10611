"""The minimiser of the penalised losses, from its start to its status."""
