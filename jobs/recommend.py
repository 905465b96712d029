"""`spark-submit jobs/recommend.py ARGS` is `cfspark recommend ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["recommend", *sys.argv[1:]]))
