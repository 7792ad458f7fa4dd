"""Each agent completes a long task while two of its three engines are killed."""

import itertools
import json

import pytest

from tests.clients.agents import ClaudeCode, Codex, OpenCode
from tests.clients.files import draw
from tests.clients.script import LAST_UUID, SUBTASK, SUBTASK_ANSWER, TURN, Step, has_image

FIRST, SECOND = (f"echo {name} | tee -a runs.log" for name in ("first", "second"))
FILL = f"cat long.txt # {TURN}"
PATCH = "*** Begin Patch\n*** Update File: code.txt\n@@\n-old\n+new\n*** End Patch\n"
LOOKUP = Step("lookup", {"key": "owls"})


def shell_steps(tool, parameter):
    """Two commands in which an engine dies, and one that fills the context."""
    return (
        Step(tool, {parameter: FIRST}, hang_in="reasoning"),
        Step(tool, {parameter: SECOND}, hang_in="call"),
        Step(tool, {parameter: FILL}, fills_context=True),
    )


def codex_task(work, model):
    first, second, fill = shell_steps("exec_command", "cmd")
    image = Step("view_image", {"path": f"{work}/picture.png"})
    delegate = [Step("spawn_agent", {"message": SUBTASK})]
    delegate += [Step("wait_agent", {"targets": [LAST_UUID], "timeout_ms": 60_000})]
    if model == "gpt-5.5":  # With this name Codex has a custom tool, and tools to be searched for.
        edit = Step("apply_patch", PATCH)
        found = [Step("tool_search", {"query": "lookup note"}), LOOKUP]
        found += [Step("tool_search", {"query": "spawn_agent wait_agent"}), *delegate]
    else:
        edit = Step("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"})
        found = [LOOKUP, *delegate]
    return [first, edit, *found, image, fill, second]


def codex_code_mode_task(work, model):
    """With its own default model, Codex sends `additional_tools` and calls tools from scripts."""

    def script(step, show="text"):
        call = f"{show}(await tools.{step.tool}({json.dumps(step.arguments)}))"
        return step._replace(tool="exec", arguments=call)

    first, second, fill = map(script, shell_steps("exec_command", "cmd"))
    return [
        first,
        script(Step("apply_patch", PATCH)),
        script(LOOKUP._replace(tool="mcp__notes__lookup")),
        Step("spawn_agent", {"task_name": "sky", "message": SUBTASK}),
        Step("wait_agent", {"timeout_ms": 10_000}),
        script(Step("view_image", {"path": f"{work}/picture.png"}), show="image"),
        fill,
        second,
    ]


def claude_code_task(work, model):
    first, second, fill = shell_steps("Bash", "command")
    code = {"file_path": f"{work}/code.txt"}
    subtask = {"description": "Sky", "prompt": SUBTASK, "run_in_background": False}
    return [
        first,
        Step("Read", code),
        Step("Edit", code | {"old_string": "old", "new_string": "new"}),
        Step("ToolSearch", {"query": "select:mcp__notes__lookup"}),
        LOOKUP,
        Step("Agent", subtask),
        Step("Read", {"file_path": f"{work}/picture.png"}),
        fill,
        second,
    ]


def opencode_task(work, model):
    first, second, fill = shell_steps("bash", "command")
    code = {"filePath": f"{work}/code.txt"}
    return [
        first,
        Step("read", code),
        Step("edit", code | {"oldString": "old", "newString": "new"}),
        LOOKUP,
        Step("task", {"description": "Sky", "prompt": SUBTASK, "subagent_type": "general"}),
        Step("read", {"filePath": f"{work}/picture.png"}),
        fill,
        second,
    ]


@pytest.mark.parametrize(
    ("kind", "model", "task", "reported"),
    [
        # The last column has the requests that the agent includes in the usage that it reports.
        (OpenCode, "org/coder", opencode_task, ("step", "summary", "final")),
        (Codex, "org/coder", codex_task, ("step", "summary", "final")),
        (Codex, "gpt-5.5", codex_task, ("step", "summary", "final")),
        (Codex, "gpt-6.1-sol", codex_code_mode_task, ("step", "summary", "final")),
        (ClaudeCode, "org/coder", claude_code_task, ("step", "subtask", "summary", "final")),
    ],
    ids=["opencode", "codex", "codex-custom-tools", "codex-code-mode", "claude-code"],
)
async def test_a_coding_agent_does_not_notice_engines_die(
    rig, processes, kind, model, task, reported
):
    agent = kind(processes)
    (agent.work / "code.txt").write_text("old\n")
    (agent.work / "long.txt").write_text("".join(f"line {n} of a long file\n" for n in range(800)))
    draw(agent.work / "picture.png", "An owl")
    await rig.start(task(agent.work, model), engines=3, model=model)
    await agent.connect(rig.tap.url)

    agent.start("Do the task.")
    await rig.kill_the_engine_that_hangs("reasoning", agent)
    await rig.kill_the_engine_that_hangs("call", agent)
    await rig.assert_undisturbed(agent)

    assert agent.runs.read_text().split() == ["first", "lookup", "second"]
    assert (agent.work / "code.txt").read_text() == "new\n"
    assert rig.model_saw("note about owls") and rig.model_saw(SUBTASK_ANSWER)
    assert any(has_image(record["chat"]) for record in rig.engine_log())
    assert len(rig.engine_log("summary")) == len(rig.engine_log("subtask")) == 1
    # Until the compaction, each prompt extends the previous one, so the engine's cache is of use.
    turns = itertools.takewhile(lambda x: x["kind"] == "step", rig.engine_log("step", "summary"))
    for earlier, later in itertools.pairwise(record["chat"] for record in turns):
        for key in ("tools", "messages"):
            assert later[key][: len(earlier[key])] == earlier[key]
    counts = [record["usage"] for record in rig.engine_log(*reported)]
    assert agent.usage == tuple(map(sum, zip(*counts, strict=True)))

    timelines = await rig.timelines()
    assert sum(len(timeline["attempts"]) > 1 for timeline in timelines) >= 2
    sessions = [exchange.headers[agent.session_header] for exchange in rig.tap.posts]
    assert [timeline["session"] for timeline in timelines] == sessions
