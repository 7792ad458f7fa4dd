"""Whatever stands in a body of Responses or Messages, it is translated, relayed or refused."""

import contextlib
import copy

import pytest

from data_plane.apis.catalog import APIS
from data_plane.apis.translation.reading import Untranslatable
from data_plane.codec.checkpoints import Checkpoint
from data_plane.contract.failure import Failure
from tests.apis.translated import cipher
from tests.facade.test_messages import coding_agents_body
from tests.facade.test_responses import agents_body

ODD_VALUES = (None, True, -1, 2**70, 1.5, "", "x", [], [None], [[]], ["x"], {}, {"type": []})


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(body, path, value):
    holder = body = copy.deepcopy(body)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return body


@pytest.mark.parametrize("route", [path for path, api in APIS.items() if api.is_translated])
def test_an_odd_value_in_any_place_is_no_fault_of_the_router(route):
    body, refused = coding_agents_body() if "messages" in route else agents_body(), 0
    for path in places(body):
        for value in ODD_VALUES:
            with contextlib.suppress(Untranslatable):
                try:
                    APIS[route].translate(changed(body, path, value), None, cipher(), Checkpoint())
                except Failure as failure:
                    assert failure.param and failure.param in failure.message
                    refused += 1
    assert refused > 200
