"""Reading the text of a Cassandra .pomdp or .mdp file into tables."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NoReturn

import numpy as np

from fastpg.arguments import shown
from fastpg.arrays import FloatArray
from fastpg.errors import ModelError
from fastpg.io.entries import ANY, Entries

MOST_NAMES = 10**7
MOST_PAIRS = 10**8
COMMENT = re.compile(r"#.*")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
WHOLE = re.compile(r"\d+", re.ASCII)
SETS = ("states", "actions", "observations")
KEYWORDS = {"discount", "values", *SETS, "start", "t", "o", "r"}
AXES = {
    "t": ("actions", "states", "states"),
    "o": ("actions", "states", "observations"),
    "r": ("actions", "states", "states", "observations"),
}


class Parser:
    """After construction: `discount`, `sign`, `names` of each set, `start`, and the `tables`."""

    def __init__(self, path: str, text: str) -> None:
        self.path, self.at = path, 0
        self.text = COMMENT.sub("", text).replace(":", " : ").replace("*", " * ")
        self.tokens = self.text.split()
        self.end = len(self.tokens)
        self.tokens += ["", "", ""]
        if "\0" in "".join(self.tokens[:4]):
            self.fail("this is not UTF-8 text. Save the file as UTF-8.")

        self.discount: float | None = None
        self.sign, self.start_at = 1.0, 0
        self.names: dict[str, Sequence[Any]] = {}
        self.codes: dict[str, dict[str, int]] = {}  # what each token met so far stands for
        self.tables: dict[str, Entries] = {}
        self.axes: dict[str, list[str]] = {}
        declared = set()
        while self.at < self.end:
            keyword = self.keyword()
            if keyword is None:
                self.fail(
                    f"expected a keyword such as 'states:' or 'T:', but found {self.found()}."
                )
            if keyword in declared or (self.tables and keyword in SETS):
                self.fail(f"'{keyword}:' must come once, before the T, O and R entries.")
            self.at += 2
            if keyword in AXES:
                self.entry(keyword)
            else:
                declared.add(keyword)
                self.preamble(keyword)
        if not self.tables:
            self.open_tables()

    @cached_property
    def _tokens_to_line_ends(self) -> list[int]:
        return list(accumulate(len(line.split()) for line in self.text.split("\n")))

    def line_of(self, token: int) -> int:
        return bisect_right(self._tokens_to_line_ends, min(token, self.end - 1)) + 1

    def fail(self, cause: str, token: int | None = None) -> NoReturn:
        line = self.line_of(self.at if token is None else token)
        raise ModelError(f"{self.path}, line {line}: {cause}")

    def found(self) -> str:
        return shown(self.tokens[self.at]) if self.at < self.end else "the end of the file"

    def keyword(self) -> str | None:
        word, following = self.tokens[self.at].lower(), self.tokens[self.at + 1]
        listed = word == "start" and following.lower() in ("include", "exclude")
        return word if listed or (following == ":" and word in KEYWORDS) else None

    def words(self) -> list[str]:
        """The tokens up to the next keyword."""
        first = self.at
        while self.at < self.end and not self.keyword():
            if self.tokens[self.at] == ":":
                self.fail(
                    f"{shown(self.tokens[self.at - 1] + ':')} is not a keyword of this format."
                )
            self.at += 1
        return self.tokens[first : self.at]

    def number(self) -> float:
        token = self.tokens[self.at]
        if not NUMBER.fullmatch(token) or not math.isfinite(value := float(token)):
            self.fail(f"expected a number, but found {self.found()}.")
        self.at += 1
        return value

    def numbers(self, count: int) -> FloatArray:
        opening, tokens = self.at - 1, self.tokens[self.at : self.at + count]
        values = np.array(list(map(float, takewhile(NUMBER.fullmatch, tokens))))
        good = len(values) if np.isfinite(values).all() else int(np.isinf(values).argmax())
        self.at += good
        if good < count:
            wanted = f"{count:,} numbers for the entry at line {self.line_of(opening)}"
            self.fail(f"expected {wanted}, but found {self.found()}.")
        return values

    def preamble(self, keyword: str) -> None:
        token = self.at - 1
        if keyword == "discount":
            self.discount = self.number()
            if not 0 <= self.discount <= 1:
                self.fail(f"the discount is {self.discount:g}, but must be from 0 to 1.", token)
        elif keyword == "values":
            kind = self.tokens[self.at].lower().removesuffix("s")
            if kind not in ("reward", "cost"):
                self.fail(f"values must be 'reward' or 'cost', not {self.found()}.")
            self.sign, self.at = 1.0 if kind == "reward" else -1.0, self.at + 1
        elif keyword == "start":  # read later, since it may come before the states
            self.start_at = self.at - 1
            self.at += self.tokens[self.at] == ":"
            self.words()
        else:
            self.declare(keyword, self.words(), token)

    def declare(self, kind: str, words: list[str], token: int) -> None:
        counted = len(words) == 1 and WHOLE.fullmatch(words[0])
        count = float(words[0]) if counted else len(words)
        if not 1 <= count <= MOST_NAMES:
            self.fail(
                f"the number of {kind} is {count:g}, but must be from 1 to {MOST_NAMES:,}.", token
            )
        if not counted and len(words) == 1 and NUMBER.fullmatch(words[0]):
            self.fail(f"the number of {kind} must be a whole number, not {shown(words[0])}.", token)
        self.names[kind] = range(int(count)) if counted else tuple(words)
        self.codes[kind] = {} if counted else {word: i for i, word in enumerate(words)}
        if not counted and (len(self.codes[kind]) < count or "*" in words):
            self.fail(f"the names of the {kind} must differ from each other and from '*'.", token)
        self.codes[kind]["*"] = ANY
        S, A, O = (len(self.names.get(name, "1")) for name in SETS)
        if max(S, O) * A > MOST_PAIRS or A * S * S * O >= 2**62:
            self.fail(
                f"{S:,} states, {A:,} actions and {O:,} observations are too many: the limit is "
                f"{MOST_PAIRS:,} pairs.",
                token,
            )

    def index(self, kind: str) -> int:
        token, codes = self.tokens[self.at], self.codes[kind]
        if token not in codes:
            names = self.names[kind]
            if not WHOLE.fullmatch(token) or float(token) >= len(names):
                known = f"{shown(names)}, or " if isinstance(names, tuple) else ""
                self.fail(f"{self.found()} is not one of the {kind}: {known}0 to {len(names) - 1}.")
            codes[token] = int(float(token))
        self.at += 1
        return codes[token]

    def open_tables(self) -> None:
        for kind in SETS[:2]:
            if kind not in self.names:
                self.fail(f"'{kind}:' must be declared, before the T, O and R entries.")
        for key, axes in AXES.items():
            self.tables[key] = Entries([len(self.names.get(axis, "1")) for axis in axes])
            self.axes[key] = [axis for axis in axes if axis in self.names]

    def entry(self, key: str) -> None:
        if not self.tables:
            self.open_tables()
        token, table, axes = self.at - 1, self.tables[key], self.axes[key]
        if key == "o" and "observations" not in self.names:
            self.fail("there is an O entry, but no 'observations:'.", token)
        where = [self.index(axes[0])]
        for axis in axes[1:]:
            if self.tokens[self.at] != ":":
                break
            self.at += 1
            where.append(self.index(axis))
        if len(where) == 3 and key == "r" and self.tokens[self.at : self.at + 2] == [":", "*"]:
            self.at += 2  # an MDP's reward, with a place left for an observation
        self.at += self.tokens[self.at] == ":"
        if len(where) == len(axes):
            table.set(where, self.number(), token)
        else:
            self.block(key, where, token)

    def block(self, key: str, where: list[int], token: int) -> None:
        """The row or matrix that follows an entry's indices."""
        table, word = self.tables[key], self.tokens[self.at].lower()
        shape = table.shape[len(where) : len(self.axes[key])]
        if word == "uniform" and key != "r":
            self.at += 1
            table.set(where, 1 / shape[-1], token)
        elif word == "identity" and key != "r" and len(shape) == 2 and shape[0] == shape[1]:
            self.at += 1
            table.set_block(where, [np.arange(shape[0])] * 2, np.ones(shape[0]), token)
        elif word == "reset" and key == "t":
            self.at += 1
            start = self.start()
            table.set_block([*where, ANY][:2], np.nonzero(start), start[start != 0], token)
        else:
            block = self.numbers(math.prod(shape)).reshape(shape)
            table.set_block(where, np.nonzero(block), block[block != 0], token)

    def start(self) -> FloatArray:
        """The start distribution, which is uniform unless the file gives one."""
        count, resume = len(self.names["states"]), self.at
        if not self.start_at:
            return np.full(count, 1 / count)
        mode = self.tokens[self.start_at].lower()
        first = self.at = (
            self.start_at + 1 + (mode != ":" and self.tokens[self.start_at + 1] == ":")
        )
        words, token = self.words(), self.start_at
        self.at = first
        is_vector = any(NUMBER.fullmatch(word) and not WHOLE.fullmatch(word) for word in words) or (
            len(words) == count and all(map(WHOLE.fullmatch, words)) and sum(map(float, words)) == 1
        )
        if mode == ":" and [word.lower() for word in words] == ["uniform"]:
            start = np.full(count, 1 / count)
        elif mode == ":" and is_vector:
            start = np.array([self.number() for _ in words])
            if (
                len(start) != count
                or start.min() < 0
                or start.max() > 2
                or abs(start.sum() - 1) > 1e-4
            ):
                self.fail(
                    f"start must be {count:,} probabilities that sum to 1, but it has "
                    f"{len(start):,} that sum to {sum(start.tolist()):g}.",
                    token,
                )
        else:
            listed, chosen = [self.index("states") for _ in words], np.zeros(count, bool)
            chosen[slice(None) if ANY in listed else listed] = True
            chosen ^= mode == "exclude"
            if not chosen.any() or len(set(listed)) < len(listed):
                self.fail("start must be a distribution, or name some states, each once.", token)
            start = chosen / chosen.sum()
        self.at = resume
        return start
