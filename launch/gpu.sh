#!/usr/bin/env bash
# Trains on one GPU. Takes the arguments of `lapid train`.
set -euo pipefail
visible="${CUDA_VISIBLE_DEVICES:-0}"
export CUDA_VISIBLE_DEVICES="${visible%%,*}"
# Naming the platform makes a missing GPU an error, where JAX would fall back to the CPU.
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}"
exec lapid train "$@"
