"""The parser's tables. Lark takes a tenth of a second to build them, so they are kept in `tables.json`.

After a change to the grammar, or for a new release of Lark, run `python -m cgraph.grammar.tables` to write it anew.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

_GRAMMAR, _TABLES = Path(__file__).with_name("cgraph.lark"), Path(__file__).with_name("tables.json")


def built() -> lark.Lark:
    """A parser that is built from the grammar."""
    starts = ["start", "expression", "stray"]
    return lark.Lark(_GRAMMAR.read_text("utf-8"), parser="lalr", lexer="basic", start=starts, propagate_positions=True)


def stored() -> lark.Lark | None:
    """The parser of the stored tables, unless those are for another grammar or another release of Lark."""
    tables = json.loads(_TABLES.read_text("utf-8"), object_hook=_with_numbers)
    return lark.Lark.load(tables) if tables["origin"] == _origin() else None


def _origin() -> list[object]:
    return [zlib.crc32(_GRAMMAR.read_text("utf-8").encode()), lark.__version__]


def _with_numbers(table: dict[str, Any]) -> dict[Any, Any]:
    """Restores the keys that were numbers, which JSON has made strings."""
    return {int(key) if key.isdigit() else key: value for key, value in table.items()}


if __name__ == "__main__":
    data, memo = built().memo_serialize([TerminalDef, Rule])
    _TABLES.write_text(json.dumps({"origin": _origin(), "data": data, "memo": memo}, separators=(",", ":")) + "\n")
