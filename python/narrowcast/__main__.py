"""The `narrowcast` command."""

import signal
import sys

from narrowcast import _native


def main() -> int:
    # Python's handler would wait for the job to end. Every job survives a kill, so Ctrl-C may simply be one.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["narrowcast", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
