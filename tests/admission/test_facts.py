import pytest

from control_plane.admission.facts import Operation, facts_of
from data_plane.access.callers import ANONYMOUS
from tokenplane.v1.request_pb2 import Request


@pytest.mark.parametrize(
    ("fields", "operation", "is_splittable"),
    [
        ({"chat": {"model": "m"}}, Operation.GENERATE, True),
        ({"completion": {"model": "m"}}, Operation.GENERATE, True),
        ({"chat": {"model": "m"}, "count_tokens": True}, Operation.COUNT_TOKENS, False),
        ({"embedding": {"model": "m"}}, Operation.EMBED, False),
        ({"relay": {"model": "m", "path": "/v1/rerank"}}, "/v1/rerank", False),
        ({"relay": {"model": "m", "path": "/generate"}}, "/generate", True),
        ({"relay": {"model": "m", "path": "embedding"}}, "embedding", False),
    ],
)
def test_each_form_of_request_has_a_model_and_an_operation(fields, operation, is_splittable):
    facts = facts_of(Request(**fields), ANONYMOUS)
    assert (facts.model, facts.operation, facts.is_splittable) == ("m", operation, is_splittable)


def test_a_request_without_a_body_has_facts_so_that_its_refusal_can_be_logged():
    assert facts_of(Request(), ANONYMOUS).model == ""


def test_an_explicit_zero_differs_from_an_absent_field():
    given = facts_of(Request(rank=0, timeout={}, chat={"sampling": {"seed": 0}}), ANONYMOUS)
    absent = facts_of(Request(chat={}), ANONYMOUS)
    assert (given.rank, given.timeout, given.seed) == (0, 0, 0)
    assert (absent.rank, absent.timeout, absent.seed) == (None, None, None)
