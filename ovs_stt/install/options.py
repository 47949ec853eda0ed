"""Lets `install` take every option of `run`, and hand it on as it was typed."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from ovs_stt.daemon.options import add_options
from ovs_stt.errors import SttError


class _RunParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        add_options(self)

    def options(self) -> list[argparse.Action]:
        return list(self._actions)

    def error(self, message: str) -> NoReturn:
        raise SttError(message)


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        name = max(self.option_strings, key=len)
        word = f"{name}={values}" if isinstance(values, str) else name
        namespace.run_options = [*namespace.run_options, word]


def add_run_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options for the daemon, as for `ovs-stt run`")
    for option in _RunParser().options():
        group.add_argument(
            *option.option_strings,
            action=_Record,
            dest="run_options",
            default=[],
            nargs=option.nargs,
            metavar=option.metavar,
            help=option.help and option.help.replace("%(default)s", str(option.default)),
        )


def merge(installed: Sequence[str], given: Sequence[str]) -> list[str]:
    """An option that is not given again stays, so that an upgrade cannot drop --allow by accident."""
    _RunParser().parse_args(given)
    replaced = {word.partition("=")[0] for word in given}
    merged = [*(word for word in installed if word.partition("=")[0] not in replaced), *given]
    try:
        _RunParser().parse_args(merged)
    except SttError as error:
        raise SttError(
            f"the installed options no longer fit ({error}); give all again, with --reset"
        ) from None
    # Stable, so that the same options in any order give the same unit.
    return sorted(merged, key=lambda word: word.partition("=")[0])
