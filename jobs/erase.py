"""`spark-submit jobs/erase.py ARGS` is `cfspark erase ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["erase", *sys.argv[1:]]))
