#!/usr/bin/env bash
# Trains on all visible GPUs of this machine. Takes the arguments of `lapid train`.
# Make train.meta_batch a multiple of their number, or some will idle.
set -euo pipefail
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}"
exec lapid train "$@"
