import json

from tests.manual.guide import Guide


async def test_the_guide_to_batches(processes):
    guide = Guide("docs/guides/batches.md", processes)
    await guide.start("tokenplane up")
    assert "2 results and 0 errors" in await guide.run("batch run")
    guide.write("sdk.py", "OpenAI", language="python")
    for text in (guide.folder / "out.jsonl").read_text(), await guide.shell("python sdk.py"):
        results = [json.loads(line) for line in text.strip().splitlines()]
        assert {x["custom_id"]: x["response"]["status_code"] for x in results} == {
            "a": 200,
            "b": 200,
        }
    guide.assert_complete()
