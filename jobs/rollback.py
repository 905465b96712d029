"""`spark-submit jobs/rollback.py ARGS` is `cfspark rollback ARGS` on the submitted session."""

import sys

from cfspark.cli import main

sys.exit(main(["rollback", *sys.argv[1:]]))
