import sys

from tkernels.cli import main

sys.exit(main())
