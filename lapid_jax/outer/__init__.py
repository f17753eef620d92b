"""Outer optimizers, and the batches of tasks that they learn from."""
