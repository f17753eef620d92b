#!/usr/bin/env bash
# Table 7 of the LA-PID paper. See --help for --dry-run, --quick and --data.
exec lapid reproduce table7 "$@"
