"""Which engines are attached, by name, model and role."""

from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple
from weakref import WeakValueDictionary

from control_plane.fleet.engine import Engine
from data_plane.contract.names import MAX_NAME_CHARACTERS, OUTSIDE_PREFIX
from data_plane.contract.response_ids import model_tag, model_tag_in
from data_plane.contract.responses import stores_responses
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_MIXED, ROLE_PREFILL, Model, Role

_MAX_EMPTY_POOLS = 1000
_MAX_STATE_KEYS = 200_000


class Holder(NamedTuple):
    """The engine that stores a response. It is kept by name, since the state outlives a link."""

    engine_name: str = ""
    #: The caller that created the response, if the engine has reported that.
    owner: str = ""


class Pool:
    """The engines of one model. The pool remains, empty, while all of them are gone."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.engines: list[Engine] = []
        self.by_role: dict[Role.ValueType, list[Engine]] = {
            role: [] for role in (ROLE_MIXED, ROLE_PREFILL, ROLE_DECODE)
        }
        #: How many engines have each context limit. 0 is "unknown".
        self.context_limits: dict[int, int] = {}
        self.is_adapter = False
        #: Whether it is an external provider, which is reachable only through a route.
        self.is_outside = name.startswith(OUTSIDE_PREFIX)
        self.last_to_leave = ""

    def add(self, engine: Engine) -> None:
        model = engine.models[self.name]
        self.engines.append(engine)
        self.by_role[engine.role].append(engine)
        self.context_limits[model.context_limit] = (
            self.context_limits.get(model.context_limit, 0) + 1
        )
        self.is_adapter = bool(model.parent)

    def remove(self, engine: Engine) -> None:
        limit = engine.models[self.name].context_limit
        self.engines.remove(engine)
        self.by_role[engine.role].remove(engine)
        self.context_limits[limit] -= 1
        if not self.context_limits[limit]:
            del self.context_limits[limit]
        self.last_to_leave = engine.name

    @property
    def is_paused(self) -> bool:
        return any(engine.halted and engine.condition.paused for engine in self.engines)

    def describe(self) -> Model:
        models = [engine.models[self.name] for engine in self.engines]
        return Model(
            name=self.name,
            context_limit=max(self.context_limits),
            aliases=dict.fromkeys(alias for model in models for alias in model.aliases),
            hidden_aliases=dict.fromkeys(name for model in models for name in model.hidden_aliases),
            parent=models[0].parent,
            cold=all(model.cold for model in models),
            ignores_case=any(model.ignores_case for model in models),
            stores_no_responses=not any(
                stores_responses(engine.abilities, model)
                for engine, model in zip(self.engines, models, strict=True)
            ),
        )


class Registry:
    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.pools: dict[str, Pool] = {}
        self._aliases: dict[str, Pool] = {}
        #: The names, in lower case, of the models whose names are case-insensitive.
        self._caseless: dict[str, Pool] = {}
        #: The pools whose engines have all left, oldest first.
        self._empty: dict[str, Pool] = {}
        #: Includes forgotten pools that a request still waits on, so that a new engine joins them.
        self._in_use: WeakValueDictionary[str, Pool] = WeakValueDictionary()
        self._holders: OrderedDict[str, Holder] = OrderedDict()

    def add(self, engine: Engine) -> None:
        self.engines[engine.name] = engine
        for name, model in engine.models.items():
            pool = self.pools[name] = self._in_use.setdefault(name, Pool(name))
            pool.add(engine)
            self._empty.pop(name, None)
            self._aliases.update(dict.fromkeys((*model.aliases, *model.hidden_aliases), pool))
            if model.ignores_case:
                names = (name, *model.aliases, *model.hidden_aliases)
                self._caseless.update(dict.fromkeys(map(str.lower, names), pool))
        # Requests wait for a model whose engines have all left. If the last of them returns without
        # that model, there is no engine left to wait for.
        for pool in [pool for pool in self._empty.values() if pool.last_to_leave == engine.name]:
            self._forget(pool)

    def remove(self, engine: Engine) -> None:
        del self.engines[engine.name]
        for name in engine.models:
            pool = self.pools[name]
            pool.remove(engine)
            if not pool.engines:
                self._empty[name] = pool
        while len(self._empty) > _MAX_EMPTY_POOLS:
            self._forget(next(iter(self._empty.values())))

    def find(self, model: str) -> Pool | None:
        """The pool for a name or an alias. No name, or "default", means the only model."""
        pool = self.pools.get(model)
        if pool is None or not pool.engines:
            pool = self._aliases.get(model, pool)
        if pool is None and len(model) <= MAX_NAME_CHARACTERS:
            pool = self._caseless.get(model.lower())
        if pool is None and model in ("", "default"):
            live = [each for each in self.served() if not each.is_adapter]
            return live[0] if len(live) == 1 else None
        return pool

    def names_of(self, pools: Container[Pool]) -> tuple[list[str], list[str]]:
        """The exact and the case-insensitive names that `find` resolves to these pools."""
        names = [name for name in (*self.pools, *self._aliases) if self.find(name) in pools]
        return names, [name for name, pool in self._caseless.items() if pool in pools]

    def served(self) -> list[Pool]:
        """The fleet's own models that have an engine."""
        return [pool for pool in self.pools.values() if pool.engines and not pool.is_outside]

    def note_state(self, key: str, holder: Holder) -> None:
        self._holders[key] = holder
        if len(self._holders) > _MAX_STATE_KEYS:
            self._holders.popitem(last=False)

    def holder(self, key: str) -> Holder:
        return self._holders.get(key, Holder())

    def models_holding(self, key: str) -> list[str]:
        """The models whose engines may hold a state key.

        If no engine has reported the key, as after a restart, a model's engines are asked in turn.
        """
        if engine := self.engines.get(self.holder(key).engine_name):
            models = list(engine.models.values())
        else:
            storing = (pool for pool in self.served() if not pool.describe().stores_no_responses)
            models = [each.models[pool.name] for pool in storing for each in pool.engines]
        tag = model_tag_in(key)
        tagged = [model for model in models if model_tag(model.local_name or model.name) == tag]
        return [model.name for model in tagged or models]

    def _forget(self, pool: Pool) -> None:
        del self.pools[pool.name], self._empty[pool.name]
        self._aliases = {name: kept for name, kept in self._aliases.items() if kept is not pool}
        self._caseless = {name: kept for name, kept in self._caseless.items() if kept is not pool}
