#!/usr/bin/env bash
# The settings of ModGrad's supplement. See --help for --dry-run, --quick and --data.
exec lapid reproduce modgrad "$@"
