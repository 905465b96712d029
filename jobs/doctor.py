"""`spark-submit jobs/doctor.py ARGS` is `cfspark doctor ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["doctor", *sys.argv[1:]]))
