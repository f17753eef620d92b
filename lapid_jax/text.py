"""Reads users' text, and keeps it inert in terminals, spreadsheets, Markdown and LaTeX."""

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


def from_spreadsheet(cell: str) -> str:
    """The inverse of `spreadsheet`."""
    return cell[1:] if cell.startswith("'") and spreadsheet(cell[1:]) == cell else cell


def tidy(label: str) -> str:
    """A class's name without stray spaces."""
    return " ".join(label.split()) or label


def decoded(raw: bytes, legacy: str) -> str:
    """By its byte-order mark, or else as UTF-8, or else in the `legacy` encoding."""
    from bs4.dammit import UnicodeDammit  # Few commands read text.

    return UnicodeDammit(raw, user_encodings=["utf-8", legacy]).unicode_markup or ""


def unscrambled(cell: str) -> str:
    """Excel opens the UTF-8 that we write as Windows-1252, and saves `café` as `cafÃ©`. This undoes that."""
    try:
        return cell.encode("cp1252").decode("utf-8")
    except UnicodeError:
        return cell


def markdown(text: str) -> str:
    """For a table cell."""
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9]))", r"\\\1", printable(text))


def latex(text: str) -> str:
    """For a table cell."""
    return "".join(_LATEX.get(character, character) for character in printable(text))
