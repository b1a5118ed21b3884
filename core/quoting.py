"""Whether a tab-separated table's quotation marks are text, as TSV defines, or quoting, as pandas and Excel write."""

import re

QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')


def is_quoted(text: str) -> bool | None:
    """`text` starts at the header. None where it reads as well one way as the other."""
    cells = QUOTED_CELL.findall(text) if '"' in text else []
    masked = QUOTED_CELL.sub("\0", text) if cells else text
    if not cells or '"' in masked:  # a writer that quotes leaves no mark outside a quoted cell
        return False
    if (aligned := _is_aligned(masked)) != _is_aligned(text):
        return aligned
    if "\0" in masked.partition("\n")[0] or any('""' in cell[1:-1] for cell in cells):
        return True
    if any("\n" in cell or "\t" in cell for cell in cells):
        if _encloses_rows(text, masked):
            return False
        return None if aligned else True
    if all("," in cell for cell in cells) and "," not in masked:  # Excel quotes just the cells that have a comma
        return True if len(cells) > 1 else None
    whole_column = any(set(column) == {"\0"} for column in zip(*_rows(masked)[1:], strict=False))
    return None if whole_column else False


def _rows(text: str) -> list[list[str]]:
    return [line.split("\t") for line in text.split("\n") if line.strip()]


def _is_aligned(text: str) -> bool:
    return len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1


def _encloses_rows(text: str, masked: str) -> bool:
    """Whether the lines between the marks have ids of their own, of the same form as the other rows'."""
    for literal, outside in zip(*(zip(*_rows(each)[1:], strict=False) for each in (text, masked)), strict=False):
        distinct = len(set(literal)) == len(literal) > len(outside)
        if distinct and set(map(_form, literal)) == set(map(_form, outside)):
            return True
    return False


def _form(cell: str) -> str:
    """`d7` and `d12` have one form, and so have all hashes."""
    return re.sub(r"[0-9a-f-]{8,}|\d+", "0", cell)
