#!/usr/bin/env bash
# Trains on all chips of this TPU VM. Takes the arguments of `lapid train`.
set -euo pipefail
export JAX_PLATFORMS="${JAX_PLATFORMS:-tpu,cpu}"
exec lapid train "$@"
