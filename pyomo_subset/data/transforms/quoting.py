"""Find the quoted parts of a formula, whose characters are data and never syntax."""

import re

# A name in backticks, or a Python string literal. Matching from each escaped quote is quadratic.
QUOTED_PATTERN = r"""`[^`]*`|(?<!\\)(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_SYNTAX_CHARACTERS = "()[]{}`'\"\\%"
# Unicode reserves these noncharacters for a program's internal use.
_PLACEHOLDERS = "".join(chr(0xFDD0 + index) for index in range(len(_SYNTAX_CHARACTERS)))
_MASK_TABLE = str.maketrans(_SYNTAX_CHARACTERS, _PLACEHOLDERS)
_UNMASK_TABLE = str.maketrans(_PLACEHOLDERS, _SYNTAX_CHARACTERS)
_TOKEN_PATTERN = re.compile(rf"{QUOTED_PATTERN}|.", re.DOTALL)


def mask_quoted(text: str) -> str:
    """Replace the brackets and quotes inside quoted text, which Formulaic reads as syntax."""
    return re.sub(
        QUOTED_PATTERN, lambda m: m[0][0] + m[0][1:-1].translate(_MASK_TABLE) + m[0][-1], text
    )


def unmask_quoted(text: str) -> str:
    """Undo `mask_quoted`."""
    return text.translate(_UNMASK_TABLE)


def split_unquoted(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is outside brackets, backticks and string literals."""
    parts, start, index, depth = [], 0, 0, 0
    while match := _TOKEN_PATTERN.match(text, index):
        # Outside brackets, a quote is an apostrophe in a column name.
        token = match[0] if depth or text[index] == "`" else text[index]
        index += len(token)
        depth = max(0, depth + (token in ("(", "[", "{")) - (token in (")", "]", "}")))
        if token == separator and not depth:
            parts.append(text[start : index - 1])
            start = index
    return [*parts, text[start:]]


def normalize_term_name(name: object) -> frozenset[tuple[str, ...]]:
    """Return the tokens of each variable in a term's name, which all its spellings share.

    Spacing, backticks, the kind of quote and the order of the variables are ignored.
    """
    return frozenset(
        tokens
        for part in split_unquoted(str(name), ":")
        for tokens in _tokenize_variable(part.strip())
    )


def _tokenize_variable(text: str) -> list[tuple[str, ...]]:
    # The name of a term shows a bare column without backticks, so its colons separate too.
    if re.fullmatch("`[^`]*`", text):
        return list(normalize_term_name(text[1:-1]))
    tokens = re.findall(rf"{QUOTED_PATTERN}|\w+|\S", text)
    return [tuple(t[1:-1] if re.fullmatch(QUOTED_PATTERN, t) else t for t in tokens)]
