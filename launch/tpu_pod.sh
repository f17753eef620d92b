#!/usr/bin/env bash
# Trains on every host of a TPU pod, from your own machine. Takes the arguments of `lapid train`.
# Each host needs lapid_jax[tpu] and the data. Set LAPID_COMMAND if `lapid` is not on its PATH.
set -euo pipefail
remote="LAPID_DISTRIBUTED=1 JAX_PLATFORMS=\${JAX_PLATFORMS:-tpu,cpu} $(printf '%q ' "${LAPID_COMMAND:-lapid}" train "$@")"
exec gcloud compute tpus tpu-vm ssh "${TPU_NAME:?set TPU_NAME}" --zone="${TPU_ZONE:?set TPU_ZONE}" \
  --worker=all --command="$remote"
