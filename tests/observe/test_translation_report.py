"""Dropped fields and relays in the metrics, the log and the fleet's status."""

import logging
from types import SimpleNamespace

import aiohttp

from control_plane.observe.rates import Rates
from control_plane.observe.translation import MAX_FIELDS, TranslationReport
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tests.ops.served import Served, samples
from tests.sidecar.mocks.openai import OpenAiMock
from tokenplane.v1.request_pb2 import Request


def test_labels_and_log_lines_stay_bounded_whatever_clients_send(caplog):
    caplog.set_level(logging.INFO, "tokenplane")
    report, rates = TranslationReport(), Rates(lambda: 0.0)
    for name in ["known", 'a"\nb', *(f"field{number}" for number in range(1000)), "known"]:
        request = Request(ignored_fields=[name], relay_cause=name)
        report.ended(SimpleNamespace(request=request, tries=1), None)
        rates.now("m").count_relay(name)
    for family in report.collect():
        counts = {next(iter(each.labels.values())): each.value for each in family.samples}
        assert len(counts) == MAX_FIELDS and sum(counts.values()) == 1003
        assert counts["known"] == 2 and 'a"\nb' not in counts
    assert len(caplog.records) == 2 * MAX_FIELDS
    relayed = rates.recent("m", 300).relayed
    assert len(relayed) < 10 and relayed["known"] == 2 and sum(relayed.values()) == 1003


async def test_a_separate_facade_makes_both_visible_on_the_control_plane(processes):
    engine = await OpenAiMock().start()
    engine.routes["/v1/responses"] = engine.list_models  # Any JSON will do.
    served, port = Served(processes, "--upstream", engine.url, env={}), free_port()
    try:
        await served.has()
        await until(served.engines)
        facade = processes.tokenplane("facade", "--port", port, "--control-plane", served.address)
        await facade.says("listening")
        for fields in ({"novel": 1}, {"background": True}) * 2:
            body = {"input": "Hi", "store": False} | fields
            url = f"http://127.0.0.1:{port}/v1/responses"
            async with aiohttp.request("POST", url, json=body) as reply:
                assert reply.status == 200, await reply.text()
        metrics = samples(await served.text("/metrics"))
        counts = {(each.name, *each.labels.values()): each.value for each in metrics}
        assert counts["tokenplane_ignored_fields_total", "novel"] == 2
        assert counts["tokenplane_relayed_requests_total", "background"] == 2
        await served.process.says("relay_cause=background")
        log = served.process.output
        assert (log.count(" field=novel"), log.count(" cause=background")) == (1, 1)
        status = processes.tokenplane("status", "--control-plane", served.address)
        await status.says("relayed 2 requests in the last 5 minutes because of background")
    finally:
        await engine.stop()
