"""Reads settings from TOKENPLANE_* environment variables."""

import re
import sys
from collections.abc import Mapping

from data_plane.runtime.options import VARIABLE_PREFIX, UsageError, suggestion
from tokenplane.config.commands import Command, known_keys

# Kubernetes sets these in every pod for each service whose name begins with "tokenplane".
_SERVICE_NAME = re.compile(r"_SERVICE_(HOST|PORT)(_|$)|_PORT_\d+_(TCP|UDP|SCTP)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")


def read_variables(command: Command, environment: Mapping[str, str]) -> dict[str, object]:
    values = {}
    for name, text in environment.items():
        if not name.upper().startswith(VARIABLE_PREFIX) or _is_kubernetes_variable(name, text):
            continue
        option = command.options.get(name.removeprefix(VARIABLE_PREFIX).lower())
        if option is None or option.flag_only or name != option.variable:
            _check_name(name)
        # Compose files and shell scripts turn an unset variable into an empty one, so skip those.
        elif text:
            values[option.key] = option.from_variable(text)
    return values


def _is_kubernetes_variable(name: str, text: str) -> bool:
    return bool(
        _SERVICE_NAME.search(name) or (name.endswith("_PORT") and _SERVICE_VALUE.match(text))
    )


def _check_name(name: str) -> None:
    """Reject a misspelt setting. Only warn of a dissimilar name, which may be for another tool."""
    known = [key.upper() for key in known_keys()]
    if name in {VARIABLE_PREFIX + key for key in known}:
        return
    if hint := suggestion(name[len(VARIABLE_PREFIX) :], known, cutoff=0.75):
        raise UsageError(
            f"{name} is not a setting{hint.replace('mean ', 'mean ' + VARIABLE_PREFIX)}"
        )
    print(f"tokenplane: ignoring {name}, which is not a setting", file=sys.stderr)
