"""The layout of the store in Valkey or Redis: its scripts, and the migration from format 1.

A value is the string `tokenplane:TABLE:KEY`. Two sorted sets list these names: one in order, for
scans, and one by expiry time, so that the names of expired values can be removed from the first.
"""

import math
from collections.abc import Awaitable, Callable

from redis.asyncio import Redis
from redis.exceptions import RedisError

from control_plane.store.backends.backend import Commit, Value

FORMAT_VERSION = 2
FORMAT_KEY = "tokenplane:format"
#: A random value. When it changes, the server has lost its data.
EPOCH_KEY = "tokenplane:epoch"
_BATCH = 500

_PRELUDE = """
local index, expiry = 'tokenplane:index', 'tokenplane:expiry'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function remove(name)
    redis.call('DEL', 'tokenplane:' .. name)
    redis.call('ZREM', index, name)
    redis.call('ZREM', expiry, name)
end
"""
# ARGV: a channel, a message, and then triples of operation, name and data. It returns 0 if an
# expected value differs, and otherwise 1. A full server lets a script go on once it has deleted.
COMMIT = f"""{_PRELUDE}
local format = redis.call('GET', '{FORMAT_KEY}')
if format and format ~= '1' and format ~= '{FORMAT_VERSION}' then
    return redis.error_reply('ERR it has a later format')
end
for i = 3, #ARGV, 3 do
    local operation, name, data = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    local key = 'tokenplane:' .. name
    if operation == 'absent' then
        if redis.call('EXISTS', key) == 1 then return 0 end
    elseif operation == 'equal' then
        if redis.call('GET', key) ~= data then return 0 end
    elseif operation == 'delete' then
        remove(name)
    elseif operation == 'add' then
        if redis.call('INCRBY', key, data) > 0 then
            redis.call('ZADD', index, 0, name)
        else
            remove(name)
        end
    elseif operation == 'set' then
        redis.call('SET', key, data)
        redis.call('ZADD', index, 0, name)
        redis.call('ZREM', expiry, name)
    else -- The operation is the value's lifetime in milliseconds.
        redis.call('SET', key, data, 'PX', operation)
        redis.call('ZADD', index, 0, name)
        redis.call('ZADD', expiry, now + operation, name)
    end
end
if ARGV[1] ~= '' then redis.pcall('PUBLISH', ARGV[1], ARGV[2]) end
return 1
"""
# ARGV: a range command, its two bounds and a limit. It returns how many names it visited, the last
# of them, and those that still have a value.
SCAN = """
local names = redis.call(ARGV[1], 'tokenplane:index', ARGV[2], ARGV[3], 'LIMIT', 0, ARGV[4])
local found = {}
for _, name in ipairs(names) do
    if redis.call('EXISTS', 'tokenplane:' .. name) == 1 then found[#found + 1] = name end
end
return {#names, names[#names] or '', cjson.encode(found)}
"""
TIDY = f"""{_PRELUDE}
for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now - 1, 'LIMIT', 0, 2000)) do
    remove(name)
end
"""


def commit_arguments(commit: Commit) -> list[str | bytes | int]:
    """The triples for COMMIT: the conditions, then the deletions, then the other changes."""
    table, arguments = commit.table, list[str | bytes | int]()
    for key, data in commit.expected.items():
        arguments += "absent" if data is None else "equal", f"{table}:{key}", data or b""
    for key, change in sorted(commit.changes.items(), key=lambda item: item[1] is not None):
        if change is None:
            arguments += "delete", f"{table}:{key}", b""
        elif isinstance(change, int):
            arguments += "add", f"{table}:{key}", change
        else:
            lifetime = "set" if change.ttl is None else _milliseconds(change.ttl)
            arguments += lifetime, f"{table}:{key}", change.data
    return arguments


async def read_identity(redis: Redis) -> tuple[int, object]:
    """The format version (0 if empty) and the epoch. Raises RedisError for a later format."""
    found, epoch = await redis.mget(FORMAT_KEY, EPOCH_KEY)
    version = found[:20].decode(errors="replace") if isinstance(found, bytes) else "0"
    if version not in ("0", "1", str(FORMAT_VERSION)):
        raise RedisError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
    return int(version), epoch


async def migrate_usage(redis: Redis, commit: Callable[[Commit], Awaitable[bool]]) -> None:
    """Turn format 1's hash of usage for each day into rows. Its responses are read as they are.

    This can be interrupted and repeated, also by several replicas at once.
    """
    async for key in redis.scan_iter("tokenplane:usage:????-??-??", 10_000, "hash"):
        day, lifetime = key.decode().rpartition(":")[2], await redis.pttl(key)
        ttl = lifetime / 1000 if lifetime > 0 else None
        rows = [
            (f"{day}/{field.decode(errors='replace')}", Value(counts, ttl))
            async for field, counts in redis.hscan_iter(key, count=_BATCH)
        ]
        for start in range(0, len(rows), _BATCH):
            await commit(Commit("usage", dict(rows[start : start + _BATCH]), {}))
        await redis.delete(key)


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(max(seconds * 1000, 1), 1e13))
