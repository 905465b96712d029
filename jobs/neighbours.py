"""`spark-submit jobs/neighbours.py ARGS` is `cfspark neighbours ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["neighbours", *sys.argv[1:]]))
