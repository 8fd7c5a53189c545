import re
from pathlib import Path

import pytest

from warpglass.ptx import parser
from warpglass.ptx.parser import parse
from warpglass.ptx.text import read

RECORDINGS = Path(__file__).parents[1] / "recordings"
FILES = sorted(RECORDINGS.rglob("*.ptx"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(RECORDINGS)))
def test_recorded_module(path, monkeypatch):
    text = read(path)
    parsed = parse(text, path.name)
    kernels = {name for name, function in parsed.functions.items() if function.is_entry}
    assert kernels == set(re.findall(r"\.entry\s+(\w+)", text)) != set()

    lines = text.split("\n")
    found = [each for function in parsed.functions.values() for each in function.body or ()]
    assert all(each.opcode.partition(".")[0] in lines[each.line - 1] for each in found)

    # The shortcut for ordinary instructions must give what the token reader gives.
    monkeypatch.setattr(parser, "_ORDINARY", re.compile("(?!)"))
    assert repr(parse(text, path.name).functions) == repr(parsed.functions)
