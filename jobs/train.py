"""`spark-submit jobs/train.py ARGS` is `cfspark train ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
