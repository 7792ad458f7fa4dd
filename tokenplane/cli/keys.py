"""`tokenplane keys create`, `list`, `expire` and `revoke`: API keys that the router stores."""

import re
import sys
import time
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from data_plane.access.callers import LIMITS
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import cell, local_time, new_console, table
from tokenplane.config.configuration import Configuration
from tokenplane.config.key_settings import ExpirySettings, KeyNameSettings, NewKeySettings
from tokenplane.config.settings import OutputSettings
from tokenplane.v1 import key_pb2 as pb

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


async def create(config: Configuration, admin: Admin) -> None:
    settings = config.get(NewKeySettings)
    request = pb.CreateKeyRequest(
        name=config.get(KeyNameSettings).key_name,
        team=settings.team,
        expire_time=_expiry(config),
        limits=pb.KeyLimits(**{limit: getattr(settings, limit) for limit in LIMITS}),
    )
    reply = await admin.call(admin.stub.CreateKey, request)
    if config.get(OutputSettings).json:
        print_json(reply)
        return
    # Standard output has only the key, so that a script can capture it.
    print(
        printable(f"Created {reply.name}. Its key is shown only once:"), file=sys.stderr, flush=True
    )
    print(reply.key)


async def show(config: Configuration, admin: Admin) -> None:
    reply = await admin.call(admin.stub.ListKeys, pb.ListKeysRequest())
    if config.get(OutputSettings).json:
        print_json(reply)
    elif not reply.keys:
        print("No keys have been issued; `tokenplane keys create` issues one.")
    else:
        headings = ("NAME", "TEAM", "CREATED", "EXPIRES", "LIMITS", "STATE")
        rows = (list(map(cell, _row(key))) for key in reply.keys)
        new_console().print(table(headings, rows, (), "STATE"))


async def expire(config: Configuration, admin: Admin) -> None:
    name, at = config.get(KeyNameSettings).key_name, _expiry(config)
    reply = await admin.call(admin.stub.ExpireKey, pb.ExpireKeyRequest(name=name, expire_time=at))
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print(printable(f"{name} expires {f'at {local_time(at)}' if at else 'now'}"))


async def revoke(config: Configuration, admin: Admin) -> None:
    name = config.get(KeyNameSettings).key_name
    reply = await admin.call(admin.stub.RevokeKey, pb.RevokeKeyRequest(name=name))
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print(printable(f"{name} is revoked"))


def _row(key: pb.KeyStatus) -> tuple[str, ...]:
    limits = " ".join(f"{field.name}={value}" for field, value in key.limits.ListFields())
    return (
        key.name,
        key.team or "-",
        local_time(key.create_time),
        local_time(key.expire_time) if key.HasField("expire_time") else "never",
        limits or "-",
        f"{key.state}: {key.problem}" if key.problem else key.state,
    )


def _expiry(config: Configuration) -> Timestamp | None:
    if not (text := config.get(ExpirySettings).expires):
        return None
    if duration := re.fullmatch("([0-9]{1,6})([smhd])", text):
        return Timestamp(seconds=int(time.time()) + int(duration[1]) * _UNIT_SECONDS[duration[2]])
    try:
        at = datetime.fromisoformat(text)
        return Timestamp(seconds=int(at.replace(tzinfo=at.tzinfo or UTC).timestamp()))
    except (ValueError, OverflowError):
        raise UsageError(
            f"--expires must be a duration such as 90d or a date such as 2030-01-31, not {text!r}"
        ) from None
