"""The `octile` command."""

import argparse
import sys
from collections.abc import Sequence

from octile._cli import bench, demo, info, tune
from octile._cli.common import CommandError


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
    try:
        arguments.run(arguments)
    except CommandError as error:
        print(f"octile {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
