"""Each field of a job and of an engine has one writer. Variables are recognised by their names."""

import ast
import re
from pathlib import Path

import control_plane

ROOT = Path(control_plane.__file__).parent
# What may be assigned from outside the object, and where. The first match applies.
OWNERS = {
    r"\bwaits\.": "queue/",
    r"\bengine\.health$": "health/verdicts.py",
    r"\bengine\.(leases|active_tokens|background)$": "routing/lease.py",
    r"\bengine\.link\.": "fleet/",
    r"\bhealth\.": "health/",
    r"\b(job|waiter|engine)(\.\w+)+$": "nowhere",
}


def test_no_module_writes_a_field_that_another_owns():
    writes = [
        (path.relative_to(ROOT).as_posix(), ast.unparse(node))
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    assert ("health/verdicts.py", "engine.health") in writes
    for path, field in writes:
        owner = next((OWNERS[each] for each in OWNERS if re.search(each, field)), "")
        assert path.startswith(owner), f"{path} writes {field}"
