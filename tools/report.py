"""The replay-report command."""

from replay_tools.report import main

if __name__ == "__main__":
    main()
