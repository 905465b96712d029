"""`spark-submit jobs/export.py ARGS` is `cfspark export ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["export", *sys.argv[1:]]))
