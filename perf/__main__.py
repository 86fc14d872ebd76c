import sys

from perf.commands import main

sys.exit(main())
