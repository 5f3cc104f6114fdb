"""How a benchmark starts kernelloop, in its own interpreter."""

import sys

KERNELLOOP = [sys.executable, "-P", "-c", "from kernelloop.cli.main import main; main()"]
