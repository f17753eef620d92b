"""`python -m lapid_jax` is `lapid`."""

import sys

from lapid_jax.cli import main

sys.exit(main())
