"""Runs docs/guides/keys.md."""

from tests.keys.provider import Provider
from tests.manual.guide import Guide


async def test_the_guide(processes):
    guide = Guide("docs/guides/keys.md", processes)
    guide.write("tokenplane.toml", "[[team]]")
    await guide.spawn(guide.with_ports("vllm serve m --port 8001")).says("complete")
    await guide.start("tokenplane serve")
    await guide.has_engines(1, secret="$(cat ~/.local/state/tokenplane/admin-secret)")

    await guide.run("keys create")
    assert '"choices"' in await guide.run("/v1/chat/completions")
    assert '"key"' in await guide.run("/api/v1/keys")
    listing = await guide.run("keys revoke")
    assert "carol is revoked" in listing and listing.count("active") == 1 and "2099" not in listing
    assert "was revoked" in await guide.run("/v1/chat/completions")

    async with Provider() as provider:
        table = guide.block("[oidc]", "toml")
        with (guide.folder / "tokenplane.toml").open("a") as file:
            file.write(table.replace("https://login.example.com/realms/staff", provider.issuer))
        guide.env["KEY"] = provider.token(sub="bob", team=None, groups=["staff", "search"])
        await guide.until(guide.block("/v1/chat/completions"), '"choices"')
    usage = await guide.run("--by-key")
    assert "carol" in usage and "bob" in usage
    guide.assert_complete()
