"""`spark-submit jobs/maintain.py ARGS` is `cfspark maintain ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["maintain", *sys.argv[1:]]))
