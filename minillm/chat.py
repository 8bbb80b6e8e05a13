"""`python -m minillm.chat` is `minillm chat`."""

import sys

from minillm.cli.app import main

if __name__ == "__main__":
    main(["chat", *sys.argv[1:]])
