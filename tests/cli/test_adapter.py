"""`tokenplane adapter`, against a real `serve`."""

import json

from data_plane.contract.failure import Failure
from tests.app.rig import SteeredEngine


class AdaptedEngine(SteeredEngine):
    async def watch(self, report):
        self.report, self.adapters = report, {}

    async def load_adapter(self, name, source):
        if source == "missing":
            raise Failure.invalid("there is no such folder")
        self.adapters[name] = source
        await self._report()

    async def unload_adapter(self, name):
        del self.adapters[name]
        await self._report()

    async def _report(self):
        profile = await self.describe()
        for name in self.adapters:
            profile.models.add(name=name, parent=self.model)
        self.report.profile(profile)


async def test_an_adapter_goes_on_all_engines_or_some_with_a_result_for_each(router):
    await router.start("serve")
    a, b = AdaptedEngine(), AdaptedEngine()
    for name, engine in (("a", a), ("b", b), ("c", SteeredEngine())):
        await router.add(name, engine)
    await router.add("other", AdaptedEngine("another model"))

    loaded = await router.cli("adapter load", "sql", "/adapters/sql", "--model", "m")
    assert loaded.stdout == "a: loaded\nb: loaded\nc: failed: this engine cannot load adapters\n"
    assert (loaded.returncode, loaded.stderr) == (
        1,
        "tokenplane: sql was not loaded on 1 of 3 engines\n",
    )
    assert (await router.chat(model="sql")).status == 200

    some = await router.cli("adapter load", "--engine", "b", "x", "--source", "/x", "--json")
    assert json.loads(some.stdout)["outcomes"] == [{"engine": "b"}]
    assert (a.adapters, b.adapters) == (
        {"sql": "/adapters/sql"},
        {"sql": "/adapters/sql", "x": "/x"},
    )

    assert (await router.cli("adapter unload", "sql")).stdout == "a: unloaded\nb: unloaded\n"
    assert "sql" not in a.adapters | b.adapters


async def test_mistakes_name_their_cause_and_change_nothing(router):
    await router.start("serve")
    await router.add("a", engine := AdaptedEngine())
    await router.add("other", AdaptedEngine("another model"))
    for words, says in [
        (("adapter",), "`tokenplane adapter load` or `tokenplane adapter unload`"),
        (("adapter load", "x"), "needs SOURCE"),
        (("adapter load", "x", "/x"), "name one of the fleet's models"),
        (("adapter load", "m", "/x", "--model", "m"), "already stands for the model"),
        (("adapter load", "x" * 300, "/x", "--model", "m"), "1 to 256"),
        (("adapter load", "x", "/x", "--engine", "b"), "no engine is named 'b'"),
        (("adapter load", "x", "/x", "--model", "m", "--engine", "other"), "does not serve 'm'"),
        (("adapter load", "x", "missing", "--model", "m"), "no such folder"),
        (("adapter unload", "m"), "no engine has an adapter named 'm'"),
    ]:
        result = await router.cli(*words)
        assert result.returncode and says in result.stdout + result.stderr, words
    assert not engine.adapters
