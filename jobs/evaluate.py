"""`spark-submit jobs/evaluate.py ARGS` is `cfspark evaluate ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
