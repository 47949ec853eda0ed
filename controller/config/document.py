"""YAML as a tree of text with line numbers.

YAML's own typing is never used: it reads 010 as 8, `no` as false and 1:30 as 90, and it lets a
repeated entry replace the first. Every value stays text until its field says what it must be.
"""

from __future__ import annotations

import codecs
import difflib
import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Final

import yaml

from ovs_stt.errors import SttError

_MAX_DEPTH: Final = 16
_LOADER: Final = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_QUOTE_HINT: Final = 'put quotes around a value that starts with *, as in "*/blue*"'
_BRACKET_HINT: Final = 'put quotes around a value that holds brackets, as in "a/tap[10-20]" or "[::1]:6653"'
_MERGE_KEY: Final = "<<"
# What aliases may add to a file, were they written out. Each value counts as its text and 16 bytes.
MAX_ALIAS_BYTES: Final = 16 * 2**20
_BYTES_PER_VALUE: Final = 16
# With the limits of networks.py, this keeps the reading of any file within 1 GB of memory.
MAX_VALUES: Final = 2_000_000
_MAX_QUOTED: Final = 60


def quote(text: str) -> str:
    """A value for a message: only its start, if it is long."""
    return repr(text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "...")


def shorten(message: str) -> str:
    """Cuts the long names that a message holds without quotes."""
    return re.sub(rf"(\S{{{_MAX_QUOTED + 10}}})\S{{4,}}", r"\1...", message)


class ConfigError(SttError):
    def __init__(self, line: int, cause: str, source: str = "") -> None:
        cause = shorten(cause)
        super().__init__(f"{source}, line {line}: {cause}" if source else f"line {line}: {cause}")
        self.line = line
        self.cause = cause


@dataclass(slots=True)
class Node:
    line: int
    # An entry of a mapping is filed under its name, and keeps the line on which that name stands.
    value: str | list[Node] | dict[str, tuple[int, Node]]
    size: int = _BYTES_PER_VALUE  # with its aliases written out

    def text(self, what: str) -> str:
        if isinstance(self.value, list):
            raise ConfigError(self.line, f"{what} must be a single value, not a list; {_BRACKET_HINT}")
        if not isinstance(self.value, str):
            raise ConfigError(self.line, f"{what} must be a single value, not a mapping")
        if not self.value.strip():
            raise ConfigError(self.line, f"{what} has no value")
        return self.value.strip()

    def items(self) -> list[Node]:
        """The items of a list. One item may stand without the brackets."""
        if isinstance(self.value, list):
            return self.value
        return [self] if self.value else []

    def entries(self, what: str) -> dict[str, tuple[int, Node]]:
        if self.value == "":
            return {}
        if not isinstance(self.value, dict):
            raise ConfigError(self.line, f"{what} must be a mapping of `name: value` entries")
        return self.value

    def fields(self, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Node]:
        entries = self.entries(what)
        known = [*required, *optional]
        for name, (line, _) in entries.items():
            if name not in known:
                hint = suggest(name, known) or f"; the fields are {', '.join(known)}"
                if name.partition(":")[0] in known:
                    hint = "; put a space after the colon"
                raise ConfigError(line, f"unknown field {quote(name)} in {what}{hint}")
        for name in required:
            if name not in entries:
                raise ConfigError(self.line, f"{what} needs the field {name!r}")
        return {name: node for name, (_, node) in entries.items()}


class Unique:
    """Refuses a value that was seen before, and names its first owner."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._owners: dict[Hashable, tuple[str, int]] = {}

    def claim(self, value: Hashable, owner: str, node: Node) -> None:
        first, line = self._owners.setdefault(value, (owner, node.line))
        if first != owner:
            raise ConfigError(
                node.line, f"{owner} repeats the {self._what} {node.value} of {first} on line {line}"
            )


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of a message that names the nearest choice, if any is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:_MAX_QUOTED].lower(), by_lower_case, n=1, cutoff=0.55)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def read_document(data: bytes) -> Node:
    text = _decode(data)
    try:
        return _TreeBuilder(yaml.parse(text, Loader=_LOADER)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n")) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        line = text.count("\n", 0, max(text.find(character), 0)) + 1
        raise ConfigError(line, f"the character {character!r} is not allowed; save as UTF-8 text") from None


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding do no harm in a comment. In a value, the replacement mark is refused.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> ConfigError:
    mark = error.problem_mark or error.context_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    cause = f"not valid YAML: {error.problem}"
    if "alias" in (error.context or ""):
        cause += f"; {_QUOTE_HINT}"
    elif "\t" in lines[index]:
        cause += "; use spaces, not tabs"
    elif lines[index].startswith("```"):
        cause += "; remove the Markdown fence"
    elif _has_bare_brackets(lines[index]):
        cause += f"; {_BRACKET_HINT}"
    elif error.context and error.context_mark and error.context_mark.line != index:
        cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
    return ConfigError(index + 1, cause)


def _has_bare_brackets(line: str) -> bool:
    """Whether a bracket touches a word, which those of YAML's own lists and mappings do not."""
    unquoted = re.sub(r""""[^"]*"|'[^']*'|\s#.*""", " ", line)
    return re.search(r"[\w/*?.-][\[{]|[\]}][\w/:*?.-]", unquoted) is not None


def _line_of(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _TreeBuilder:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, Node] = {}
        self._alias_bytes = 0
        self._values = 0

    def document(self) -> Node:
        documents = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [document for document in documents if document.value != ""]
        if not documents:
            raise ConfigError(1, "the file is empty; it needs `hosts` and `networks`")
        if len(documents) > 1:
            raise ConfigError(documents[1].line, "a second YAML document starts here; remove the `---`")
        return documents[0]

    def _node(self, event: yaml.Event, depth: int) -> Node:
        line = _line_of(event)
        if depth > _MAX_DEPTH:
            raise ConfigError(line, "lists or mappings are nested too deeply")
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(line, f"the file has over {MAX_VALUES:,} names and values; use patterns")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(line, event.anchor)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag:
            raise ConfigError(line, "YAML tags (words that start with !) are not used here; remove it")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(line, event.value, _BYTES_PER_VALUE + len(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            items = list(self._children(depth))
            node = Node(line, items, _BYTES_PER_VALUE + sum(item.size for item in items))
        else:
            entries = self._mapping(depth)
            size = sum(len(name) + value.size for name, (_, value) in entries.items())
            node = Node(line, entries, _BYTES_PER_VALUE + size)
        self._anchors[event.anchor] = node
        return node

    def _alias(self, line: int, anchor: str | None) -> Node:
        if anchor not in self._anchors:
            raise ConfigError(line, f"*{anchor} names no YAML anchor; {_QUOTE_HINT}")
        original = self._anchors[anchor]
        self._alias_bytes += original.size
        if self._alias_bytes > MAX_ALIAS_BYTES:
            raise ConfigError(
                line, f"aliases add more than {MAX_ALIAS_BYTES >> 20} MB to the file; use patterns instead"
            )
        return Node(line, original.value, original.size)

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, tuple[int, Node]]:
        entries: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        children = self._children(depth)
        for name_node in children:
            if not isinstance(name := name_node.value, str):
                raise ConfigError(name_node.line, "a name must be a single word, not a list or a mapping")
            if name == _MERGE_KEY:
                # As YAML has it: the mapping's own entries win, and then the earliest source.
                for source in next(children).items():
                    for merged_name, entry in source.entries(f"what follows `{_MERGE_KEY}`").items():
                        merged.setdefault(merged_name, entry)
                continue
            if name in entries:
                raise ConfigError(
                    name_node.line, f"{quote(name)} is repeated; the first is on line {entries[name][0]}"
                )
            entries[name] = (name_node.line, next(children))
        return merged | entries
