"""The entry point of `python -m stockade`."""

import sys

if not sys.flags.safe_path:
    # The current directory, where an earlier command could have created a module such as `ctypes.py`.
    del sys.path[0]

from stockade.cli.main import main

main()
