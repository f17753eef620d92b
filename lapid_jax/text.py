"""Keeps users' text inert in terminals, spreadsheets, Markdown and LaTeX."""

import re

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "−": "$-$",
    "→": r"$\to$",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def printable(text: str) -> str:
    """With control characters, and bytes that were not UTF-8, spelled as escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def spreadsheet(text: str) -> str:
    """With an apostrophe before anything that a spreadsheet would run as a formula."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )


def markdown(text: str) -> str:
    """For a table cell."""
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9]))", r"\\\1", printable(text))


def latex(text: str) -> str:
    """For a table cell."""
    return "".join(_LATEX.get(character, character) for character in printable(text))
