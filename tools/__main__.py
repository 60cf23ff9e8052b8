import os
import sys

if __name__ == "__main__":
    # `python -m` opens the current folder to imports, but it may hold a stranger's files.
    here, checkout = os.getcwd(), os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if sys.path[0] == here != checkout:
        del sys.path[0]

    from .cli import main

    main()
