"""Patterns for the names of hosts and ports: the shell's `*`, `?` and `[...]`, and ranges of numbers.

To the shell, `tap[10-20]` is one character out of 1, 0 to 2, and 0: it would leave tap15 out of a
network and let tap1 in. So whatever looks like a range of numbers means that range.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Final, NamedTuple

_BRACKETED: Final = re.compile(r"\[!?\]?[^\]]*\]|\{[^{}\[\]]*\}|\([^()\[\]]*\)|<[^<>\[\]]*>")
_DASH: Final = r"\s*(?:-{1,2}|\.{2,3}|to|[:~\u2010-\u2015\u2026\u2212])\s*"
_SPAN: Final = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?")
_WITH_STEP: Final = re.compile(r"([0-9]+)(:|\.\.)([0-9]+)\2([0-9]+)")
_SEPARATOR: Final = r"[\s,;|]+"
_SINGLE_DIGITS: Final = re.compile(rf"\[!?[0-9](-[0-9])?({_SEPARATOR}[0-9](-[0-9])?)*\]")
_MAX_STEPS: Final = 4096
_MAX_DIGITS: Final = 64
_DIGITS: Final = re.compile(r"[0-9]*")
_SPECIAL: Final = re.compile(r"[*?\[{(<]")
# Stands for a range among the shell's patterns. YAML allows it in no file.
_PLACEHOLDER: Final = "\ufffe"


class _Span(NamedTuple):
    first: int
    last: int
    step: int
    width: int  # 0 unless the numbers have leading zeros

    def spell(self, number: int) -> str:
        return str(number).zfill(self.width)

    def holds(self, digits: str) -> bool:
        number = int(digits)
        return number in range(self.first, self.last + 1, self.step) and self.spell(number) == digits


class _Range(NamedTuple):
    spans: list[_Span]
    is_negated: bool
    # A wildcard takes no digits of the number: vm[10-20]* is not vm100.
    follows_wildcard: bool
    precedes_wildcard: bool

    def find_ends(self, name: str, start: int) -> Iterator[int]:
        """Yields the end of each number of the range that begins at `start`."""
        digits = found[0] if (found := _DIGITS.match(name, start, start + _MAX_DIGITS)) else ""
        if not digits or (self.follows_wildcard and name[start - 1 : start].isdigit()):
            return
        for length in range(len(digits) if self.precedes_wildcard else 1, len(digits) + 1):
            number = digits if self.is_negated else digits[:length]
            if any(span.holds(number) for span in self.spans) != self.is_negated:
                yield start + length


def _read_spans(text: str) -> list[_Span]:
    """Empty unless all of `text` is numbers and ranges of them."""
    spans = []
    text = re.sub(_DASH, "-", _WITH_STEP.sub(r"\1-\3/\4", text.strip()))
    for item in re.split(_SEPARATOR, text):
        if not (found := _SPAN.fullmatch(item)):
            return []
        ends, step = (found[1], found[2] or found[1]), int(found[3] or 1)
        first, last = sorted(map(int, ends))
        if step > 1 and (last - first) // step > _MAX_STEPS:
            return []
        width = max(len(end) if end.startswith("0") and end != "0" else 0 for end in ends)
        spans.append(_Span(first, last, step, width))
    return [] if text.isdigit() else spans


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        # A set of single digits, as in tap[0-3], is the shell's own, and not among these.
        self.ranges: list[_Range] = []
        self._examples: list[str] = []
        glob = _BRACKETED.sub(self._take_range, text)
        fixed = re.split(rf"[*?{_PLACEHOLDER}]|\[.*\]|\[", glob)
        self.is_literal = len(fixed) == 1
        self.prefix, self.suffix = fixed[0], "" if self.is_literal else fixed[-1]
        # With one 0 for each set of numbers, so that the rest can be checked as a name.
        self.outline = _BRACKETED.sub(_outline, glob).replace(_PLACEHOLDER, "0")
        # The plainest name that is meant to match.
        self.example = _fill(re.sub(r"\[([^!\]])[^\]]*\]", r"\1", glob).replace("*", ""), self._examples)
        self._globs = glob.split(_PLACEHOLDER)

    def matches(self, name: str) -> bool:
        """Follows all ways to cut the name at once. A regular expression would try them one by one."""
        starts = {0}
        for glob, numbers in zip(self._globs, self.ranges, strict=False):
            starts = {
                end
                for start in starts
                for end in range(start, len(name))
                if fnmatchcase(name[start:end], glob)
            }
            starts = {end for start in starts for end in numbers.find_ends(name, start)}
        return any(fnmatchcase(name[start:], self._globs[-1]) for start in starts)

    def _take_range(self, found: re.Match[str]) -> str:
        inner = found[0][1:-1]
        is_negated = inner.startswith(("!", "^"))
        spans = _read_spans(inner[is_negated:])
        is_ascending = all(low <= high for low, high in re.findall(r"(.)-(.)", inner))
        if not spans or (_SINGLE_DIGITS.fullmatch(found[0]) and is_ascending):
            return found[0]
        wildcards = found.string.endswith("*", 0, found.start()), found.string.startswith("*", found.end())
        self.ranges.append(_Range(spans, is_negated, *wildcards))
        self._examples.append(spans[0].spell(spans[0].first))
        return _PLACEHOLDER


def _outline(found: re.Match[str]) -> str:
    return "0" if _SINGLE_DIGITS.fullmatch(found[0]) else found[0]


def _fill(text: str, parts: list[str]) -> str:
    remaining = iter(parts)
    return re.sub(_PLACEHOLDER, lambda _: next(remaining, ""), text)


@lru_cache(maxsize=65536)
def read_pattern(text: str) -> Pattern:
    return Pattern(text)


def is_literal(text: str) -> bool:
    """Quicker than `read_pattern` for the many entries that are plain names."""
    return not _SPECIAL.search(text) or read_pattern(text).is_literal


class PatternSet:
    """Finds the patterns that match a name, and tries only those with its start and its end.

    A name without special characters is a pattern for itself, and is found whether it was given or not.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self._patterns: dict[str, dict[str, list[Pattern]]] = defaultdict(lambda: defaultdict(list))
        for pattern in map(read_pattern, {text for text in texts if not is_literal(text)}):
            self._patterns[pattern.prefix][pattern.suffix].append(pattern)
        # Most hosts have ports of the same names.
        self.find = lru_cache(maxsize=65536)(self._find)

    def _find(self, name: str) -> list[str]:
        cuts = range(len(name) + 1)
        return [name] * is_literal(name) + [
            pattern.text
            for by_suffix in filter(None, (self._patterns.get(name[:cut]) for cut in cuts))
            for cut in cuts
            for pattern in by_suffix.get(name[cut:], ())
            if pattern.matches(name)
        ]
