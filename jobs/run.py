"""`spark-submit jobs/run.py ARGS` is `cfspark run ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["run", *sys.argv[1:]]))
