"""Replicate studies: many simulated fits, batched, sharded and checkpointed."""
