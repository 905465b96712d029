import sys

from cfspark.cli import main

sys.exit(main())
