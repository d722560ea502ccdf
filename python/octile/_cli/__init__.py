"""The `octile` command."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from octile._cli import bench, demo, info, tune
from octile._cli.common import CommandError
from octile._runtime.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="octile", description="Block-scaled FP8 matrix products for NVIDIA Hopper."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in (("info", info), ("demo", demo), ("bench", bench), ("tune", tune)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
    except CommandError as error:
        print(f"octile {arguments.command}: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"octile {arguments.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
