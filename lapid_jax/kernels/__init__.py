"""Convolution and pooling as plain functions, written around the traps of XLA on CPU."""
