"""Starts the program. `health` goes round the command line, which is slow to load, since every job waits for it."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["health"]:
        from gpuledger.agent.health.command import read_request, run

        if request := read_request(sys.argv[2:]):
            sys.exit(run(request))
    from gpuledger import cli

    cli.main()


if __name__ == "__main__":
    main()
