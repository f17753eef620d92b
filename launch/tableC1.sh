#!/usr/bin/env bash
# Table C1 of the LA-PID paper. See --help for --dry-run, --quick and --data.
exec lapid reproduce tableC1 "$@"
