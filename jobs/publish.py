"""`spark-submit jobs/publish.py ARGS` is `cfspark publish ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["publish", *sys.argv[1:]]))
