"""`tokenplane check`: validates a config file for each command, without starting anything."""

import os

from control_plane.settings import ControlSettings
from control_plane.store.settings import SharingSettings
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.forwarding import forwarded_names
from data_plane.contract.wording import counted
from data_plane.facade.guard import Guard
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.terminal import printable
from data_plane.wire.channels import split_address
from tokenplane.app.upstreams import configured_upstreams
from tokenplane.config.commands import COMMANDS, Command
from tokenplane.config.config_file import read_config_file
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import CheckSettings
from tokenplane.config.variables import read_variables


def check(config: Configuration) -> None:
    settings, summary = config.get(CheckSettings), ""
    for command in COMMANDS.values():
        if "config" in command.options and settings.command in ("", command.name):
            given = read_config_file(command, settings.file)
            if command.kind == "service":
                summary = (
                    _check_service(command, given | read_variables(command, os.environ)) or summary
                )
    print(printable(f"{settings.file} is valid{summary}"))


def _check_service(command: Command, given: dict[str, object]) -> str:
    """Run a service's startup checks, which raise StartupError.

    Returns a summary of the file's contents if the service has a control plane, and otherwise "".
    """
    config = Configuration(command, {"url": ""} | given)  # `attach` may get its URL as a flag.
    config.validate()
    structs = {group.struct for group in command.groups}
    access = Access(config.get(AccessSettings))
    if FacadeSettings in structs:
        facade = config.get(FacadeSettings)
        Guard(access, facade)
        forwarded_names(facade.forward_header)
    if ControlSettings not in structs:
        return ""
    sharing = config.get(SharingSettings)
    for address in filter(None, (*sharing.peer, sharing.advertise_address)):
        split_address(address)
    counts = {
        "key": len(access.settings.api_key),
        "team": len(access.settings.team),
        "route": len(config.get(ControlSettings).route),
        "upstream": len(configured_upstreams(config)),
    }
    return ": " + ", ".join(counted(count, noun) for noun, count in counts.items())
