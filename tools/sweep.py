"""The replay-sweep command."""

from replay_tools.sweep import main

if __name__ == "__main__":
    main()
