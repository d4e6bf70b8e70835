"""The command line: `python -m anyattn` with run, info, check or bench."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from . import _info
from ._bench.cases import SUITES
from ._support import support
from .compat import _launch


def _print_info(target: str | None) -> None:
    if target is not None:
        print(_info.build_info(), f"on {target}:", *support(target), sep="\n")
        return
    print(_info.build_info())
    for device in _info.devices():
        print(f"{device.label:<9} {device}")
    print("arrays   ", ", ".join(_frameworks()))
    print("system   ", f"{platform.platform()}, Python {platform.python_version()}")
    for name in sorted(x for x in os.environ if x.startswith("ANYATTN_")):
        print("setting  ", f"{name}={os.environ[name]}")


def _frameworks() -> list[str]:
    """Return each installed framework and its version, without importing any."""
    versions = {str(x.metadata["Name"]).lower(): x.version for x in metadata.distributions()}
    return [
        f"{name} {version}"
        for name, version in sorted(versions.items())
        if name in ("numpy", "torch", "jax", "cupy") or name.startswith(("cupy-cuda", "cupy-rocm"))
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m anyattn")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="run a program with the drop-ins in all its processes", allow_abbrev=False
    )
    run.add_argument(
        "--install",
        default=",".join(_launch.DEFAULT),
        metavar="NAMES",
        help="the drop-ins, as compat.install names them (default: %(default)s)",
    )
    run.add_argument("--report", action="store_true", help="at exit, say how many calls it took")
    run.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="a script, and its arguments")
    info = commands.add_parser("info", help="print the build and the devices")
    topic = info.add_mutually_exclusive_group()
    topic.add_argument("--target", help='print what runs on one, such as "sm90", present or not')
    topic.add_argument(
        "--cmake-dir", action="store_true", help="print only the CMake package's folder"
    )
    check = commands.add_parser("check", help="test this build, in about a minute, and report")
    check.add_argument("--device", help='as info names it, such as "cpu"; default: the first GPU')
    bench = commands.add_parser("bench", help="time anyattn beside whichever peers import")
    bench.add_argument("--device", choices=["cpu", "cuda"], help="default: the best present")
    bench.add_argument("--suite", choices=list(SUITES), nargs="+", help="default: all")
    bench.add_argument(
        "--only", default="", metavar="TEXT", help='cases whose name has this, as "d128"'
    )
    bench.add_argument(
        "--peers", nargs="+", default=[], metavar="NAME", help='only these, as "FA2"'
    )
    bench.add_argument(
        "--sustained",
        action="store_true",
        help="long bursts with no rest, where power is the limit",
    )
    bench.add_argument(
        "--output",
        type=Path,
        default=Path("anyattn-bench"),
        metavar="FOLDER",
        help="for the table, JSON and plot (default: %(default)s)",
    )
    return parser


def _run(arguments: argparse.Namespace) -> NoReturn:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("run needs a script, or -m and a module.")
    _launch.run(["-m"] * arguments.module + program, arguments.install.split(","), arguments.report)


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            _run(arguments)
        if arguments.command == "info":
            if arguments.cmake_dir:
                print(_info.cmake_dir())
            else:
                _print_info(arguments.target)
            return 0
        if arguments.command == "check":
            from ._check.run import check

            _print_info(None)
            return check(arguments.device)
        from ._bench.run import bench

        return bench(
            arguments.device,
            arguments.suite or list(SUITES),
            arguments.only,
            arguments.peers,
            arguments.sustained,
            arguments.output,
        )
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
