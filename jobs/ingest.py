"""`spark-submit jobs/ingest.py ARGS` is `cfspark ingest ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["ingest", *sys.argv[1:]]))
