"""The flags of the programs that Tokenplane replaces keep their spelling and their meaning.

--workers, --max-concurrency and --timeout-graceful-shutdown are in test_processes.py, and --help in
test_help.py.
"""

import itertools
import tempfile

from tests.harness.processes import free_port


async def test_server_hosts_server_ports_and_served_model_name(router, http_engine):
    engines = [await http_engine(), await http_engine()]
    await router.start(
        "serve",
        *("--host", "127.0.0.1", "--served-model-name", "public", "--policy", "round_robin"),
        *("--server-hosts", "127.0.0.1", "127.0.0.1", "--server-ports", *(e.port for e in engines)),
        env={"TOKENPLANE_UPSTREAM_API_KEY": "engine-key"},
    )
    await router.has_ready(2)
    assert [model["id"] for model in (await router.http("/v1/models")).json["data"]] == ["public"]
    for _ in engines:
        assert (await router.chat(model="public")).events[0]["model"] == "public"
    for engine in engines:
        [(_, headers, body)] = engine.requests
        assert (headers["Authorization"], body["model"]) == ("Bearer engine-key", "m")


async def test_max_retries_and_retry_delay(router, http_engine):
    engine = await http_engine()
    await router.start("serve", "--upstream", engine.url, "--max-retries", 2, "--retry-delay", 0.6)
    engine.failures = 3
    assert (await router.chat()).status == 500
    assert len(engine.requests) == 2
    assert (await router.chat()).text == "one two"
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(engine.requests)]
    # Jitter takes up to half of the delay.
    assert min(gaps[0], gaps[2]) >= 0.29


async def test_prefill_addr_decode_addr_and_splitwise(router, http_engine, processes):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        prefill, decode = await http_engine(f"{folder}/prefill"), await http_engine()
        addresses = ("--prefill-addr", f"ipc://{folder}/prefill", "--decode-addr", decode.url)
        await router.start("serve", "--splitwise", *addresses)
        await router.has_ready(2)
        assert (await router.chat(max_tokens=9)).text == "one two"
    assert [engine.requests[0][2]["max_tokens"] for engine in (prefill, decode)] == [1, 9]

    mixed = processes.tokenplane("engine", "--simulated", "--control-plane", router.address)
    await mixed.says("--splitwise")
    assert (await router.http("/registered_number")).json == {"mixed": 0, "prefill": 1, "decode": 1}


async def test_max_waiting_time_and_request_timeout_secs(router):
    await router.start("serve", "--max-waiting-time", 0.1, "--request-timeout-secs", 1.5)
    assert (await router.chat()).status == 503
    (await router.add("stuck")).flowing.clear()
    assert (await router.chat(stream=False)).status == 504


async def test_metrics_port_and_controller_port(router):
    metrics, controller = free_port(), free_port()
    flags = ("--metrics-port", metrics, "--controller-port", controller)
    await router.start("serve", "--workers", 1, *flags)
    assert "tokenplane_" in (await router.http("/metrics", port=metrics)).body
    assert (await router.http("/controller/reset_scheduler", {}, port=controller)).status == 200
    assert (await router.http("/metrics")).status == 404
    assert (await router.http("/controller/reset_scheduler", {})).status == 404


async def test_enable_dynamic_bucket_groups_the_engines_as_listed(router, http_engine):
    # By name, the order would be the other way round.
    long, short = sorted([await http_engine(), await http_engine()], key=lambda each: each.port)
    flags = ("--server-group-threshold", 100, "--max-request-tokens", 1000)
    await router.start(
        "serve", "--enable-dynamic-bucket", *flags, "--upstream", short.url, long.url
    )
    await router.has_ready(2)
    for prompt in ["short", "short", "long " * 200, "long " * 200, "long " * 200]:
        await router.chat(prompt)
    assert (len(short.requests), len(long.requests)) == (2, 3)
    shown = (await router.http("/api/v1/config")).json["settings"]
    assert shown["max_request_tokens"] == "1000"


async def test_allow_register_lets_an_engine_register_through_a_worker(router, http_engine):
    engine = await http_engine()
    await router.start("serve", "--allow-register", "127.0.0.1/32", "--workers", 1)
    body = {"role": "mixed", "host_ip": "127.0.0.1", "port": engine.port}
    assert (await router.http("/register", body)).status == 200
    assert (await router.chat()).text == "one two"
    router.process.terminate()
    assert await router.process.exited() == 0
