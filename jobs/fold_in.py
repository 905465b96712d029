"""`spark-submit jobs/fold_in.py ARGS` is `cfspark fold-in ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["fold-in", *sys.argv[1:]]))
