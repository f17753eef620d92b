#!/usr/bin/env bash
# Table 6 of the LA-PID paper. See --help for --dry-run, --quick and --data.
exec lapid reproduce table6 "$@"
