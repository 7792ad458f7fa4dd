"""Startup, graceful shutdown and the supervision of child processes."""

import asyncio
import json
import os
import re
import resource
import signal
import socket
import sys

import psutil
import pytest

from data_plane.simulated.text import answer_text
from tests.app.rig import SteeredEngine, has_ended
from tests.harness.processes import free_port
from tests.harness.waiting import until

WHOLE_ANSWER = "old " * SteeredEngine.TOKENS
WITHOUT_EXTRA = (
    "import sys; sys.modules.update(dict.fromkeys(['onnxruntime', 'numpy', 'tokenizers', "
    "'huggingface_hub', 'safetensors', 'onnx']))"
)


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.fixture
def without_extra(tmp_path):
    """An environment in which the packages of the extra `engine` cannot be imported."""
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRA)
    return {"PYTHONPATH": str(tmp_path)}


async def one_line(process):
    assert await process.exited() in (1, 2)
    [line] = [line for line in process.output.splitlines() if " INFO " not in line]
    return line


async def test_up_serves_replaces_a_dead_engine_and_its_children_exit_with_it(
    router, without_extra
):
    secrets = {"API_KEY": "key-1", "ADMIN_SECRET": "admin-1", "ENGINE_SECRET": "engine-secret-1"}
    flags = [f"--{name.lower()}={secret}" for name, secret in secrets.items()]
    await router.start("up", "--simulated", "--step-time", 0, *flags, env=without_extra)
    router.secret = "admin-1"

    [curl] = re.findall(r"curl .*", router.process.output)
    asked = router.processes.start("sh", "-c", f"{curl} -sS --noproxy '*'", env=secrets)
    assert await asked.exited() == 0
    assert json.loads(asked.output)["choices"][0]["message"]["content"] == answer_text("Hello!", 16)

    [engine] = router.children("engine")
    engine.kill()
    await router.process.says("engine-0 was killed by signal 9")
    assert (await router.chat(secret="key-1")).text == answer_text("Hello", 16)

    children = router.children()
    assert len(children) == 2
    seen = router.process.output + repr([child.cmdline() for child in children])
    seen += (await router.http("/config-info")).body
    assert not [secret for secret in secrets.values() if secret in seen]

    router.process.kill()
    await until(lambda: all(map(has_ended, children)))


async def test_ctrl_c_lets_the_streams_of_up_finish_and_leaves_nothing(router, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    await router.start("up", "--simulated", "--prefill", 1, "--decode", 1, env={"TMPDIR": folder})
    assert await router.states() == {"decode-0": "ready", "prefill-0": "ready"}
    children = router.children()
    stream = await router.begin_chat(max_tokens=50)
    os.killpg(router.process.pid, signal.SIGINT)
    assert (await stream).text == answer_text("Hello", 50)
    assert await router.process.exited() == 0
    assert all(map(has_ended, children))
    assert not list(folder.glob("tokenplane-*"))
    assert not re.search(
        "Traceback|ERROR|(lost|waiting for) the control plane", router.process.output
    )


@pytest.mark.parametrize("workers", [0, 1])
async def test_sigterm_stops_new_work_and_finishes_the_running(router, http_engine, workers):
    engine = await http_engine()
    await router.start("serve", "--upstream", engine.url, "--workers", workers)
    engine.flowing.clear()
    stream = await router.begin_chat()
    router.process.terminate()
    await until(lambda: refuses_connections(router.port))
    assert not stream.done()
    engine.flowing.set()
    assert (await stream).text == "one two"
    assert await router.process.exited() == 0


async def test_timeout_graceful_shutdown_ends_a_stuck_stream_with_an_error(router):
    await router.start("serve", "--timeout-graceful-shutdown", 0.3)
    (await router.add("stuck")).flowing.clear()
    stream = await router.begin_chat()
    router.process.terminate()
    assert "error" in (await stream).events[-1]
    assert await router.process.exited() == 0


async def test_a_second_signal_exits_immediately(router):
    await router.start("serve", "--timeout-graceful-shutdown", 600, "--workers", 1)
    (await router.add("stuck")).flowing.clear()
    stream, children = await router.begin_chat(), router.children()
    router.process.terminate()
    await router.process.says("a second signal exits immediately")
    await until(lambda: router.process.terminate() or router.process.poll())
    assert router.process.returncode == 128 + signal.SIGTERM
    await until(lambda: all(map(has_ended, children)))
    await asyncio.gather(stream, return_exceptions=True)


async def test_sigterm_lets_a_facade_and_a_sidecar_finish_their_streams(router, http_engine):
    engine, port, processes = await http_engine(), free_port(), router.processes
    sidecar = processes.tokenplane("attach", engine.url, "--control-plane", router.address)
    facade = processes.tokenplane("facade", "--port", port, "--control-plane", router.address)
    await router.start("serve")
    await facade.says(f"listening on http://127.0.0.1:{port}")
    await router.has_ready(1)
    engine.flowing.clear()
    stream = await router.begin_chat(port=port)
    sidecar.terminate()
    facade.terminate()
    await router.has_ready(0)
    await until(lambda: refuses_connections(port))
    engine.flowing.set()
    assert (await stream).text == "one two"
    assert [await facade.exited(), await sidecar.exited()] == [0, 0]


async def test_workers_share_one_limit_and_one_set_of_metrics_and_are_replaced(router):
    await router.start("serve", "--workers", 2, "--max-concurrency", 4, "--log-format", "json")
    engine = await router.add("engine")
    engine.flowing.clear()
    workers, streams = router.children("facade"), []
    # While one worker is frozen, the other takes every connection.
    for frozen in workers:
        frozen.suspend()
        streams += [await router.begin_chat() for _ in range(3)]
        frozen.resume()
    engine.flowing.set()
    replies = await asyncio.gather(*streams)
    assert [reply.status for reply in replies] == [200] * 4 + [429] * 2
    assert {reply.text for reply in replies[:4]} == {WHOLE_ANSWER}
    metrics = (await router.http("/metrics")).body
    counts = re.findall(r"^tokenplane_requests_total\{.*\} (\S+)", metrics, re.MULTILINE)
    assert sorted(filter(None, map(float, counts))) == [2, 4]

    for worker in workers:
        worker.kill()
    await until(lambda: all(map(has_ended, workers)))
    assert (await router.chat()).text == WHOLE_ANSWER
    await until(lambda: len(router.children("facade")) == 2)
    logged = [json.loads(line) for line in router.process.output.splitlines() if line[0] == "{"]
    assert any("facade-0 was killed by signal 9" in entry["message"] for entry in logged)


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
async def test_serve_opens_two_ports_and_raises_its_open_files_limit(processes):
    line = f"ulimit -Sn 256; exec {sys.executable} -m tokenplane serve --port 0 --grpc-port 0"
    serve = processes.start("sh", "-c", line)
    await serve.says("Engines attach at")
    process = psutil.Process(serve.pid)
    ports = {str(c.laddr.port) for c in process.net_connections() if c.status == "LISTEN"}
    assert ports == set(re.findall(r"127\.0\.0\.1:(\d+)", serve.output))
    assert len(ports) == 2
    soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
    assert soft == hard


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
async def test_a_port_in_use_is_a_one_line_error(processes, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ("--port", 0, "--grpc-port", 0, flag, taken.getsockname()[1])
        line = await one_line(processes.tokenplane("up", "--simulated", *ports))
    assert "in use" in line
    assert f"another {flag}" in line


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("serve --port 0 --grpc-host 0.0.0.0", "--api-key, --engine-secret, --admin-secret"),
        ("facade --host 0.0.0.0 --api-key k", "set --admin-secret, or give --insecure"),
        ("engine --simulated --tls-ca /no/such/file", "--tls-ca"),
        ("serve --port 0 --upstream 127.0.0.1:1 http://127.0.0.1:1/v1", "named twice"),
        ("attach ftp://127.0.0.1", "ftp://127.0.0.1"),
    ],
)
async def test_a_failed_start_is_a_one_line_error(processes, flags, advice):
    assert advice in await one_line(processes.tokenplane(*flags.split()))


async def test_up_fails_with_the_error_of_an_engine_that_lacks_its_extra(processes, without_extra):
    up = processes.tokenplane("up", "--port", 0, "--grpc-port", 0, env=without_extra)
    line = await one_line(up)
    assert line.startswith("tokenplane: engine-0: the embedded engine needs ")
    assert "[engine]" in line


async def test_up_fails_with_one_line_when_the_hub_is_unreachable(processes, tmp_path):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1"}
    hub |= {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
    line = await one_line(processes.tokenplane("up", "--port", 0, "--grpc-port", 0, env=hub))
    assert "the hub cannot be reached" in line
