"""The entry point of the elevated program, the only part of Stockade that needs administrator rights."""

import io
import sys

assert sys.platform == "win32"

from stockade.backends.windows.setup.elevated_main import main

if isinstance(sys.stdout, io.TextIOWrapper):
    # Redirected output uses the ANSI code page. A name outside it must not abort setup with an exception.
    sys.stdout.reconfigure(errors="backslashreplace")
sys.exit(main(sys.argv[1:]))
