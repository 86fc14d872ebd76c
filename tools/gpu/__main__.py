import sys

from tools.gpu.cli import main

sys.exit(main())
