"""`spark-submit jobs/sweep.py ARGS` is `cfspark sweep ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["sweep", *sys.argv[1:]]))
