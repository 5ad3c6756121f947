"""How the commands print and write."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from zeropoint.errors import InvalidValueError

#: Exit statuses, as `diff` has them: the command worked but found something; it could not work.
FINDINGS, TROUBLE = 1, 2
_SHORT_CELL = 22
_EIGHTHS = " ▏▎▍▌▋▊▉"


def printable(text: object) -> str:
    """Text from a file, with no characters that would control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(text: str = "") -> None:
    print(printable(text))


def warn(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def to_json(content: Any, indent: int | None = 2) -> str:
    return json.dumps(content, indent=indent, default=str, allow_nan=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], header: bool = True) -> None:
    """A heading that starts with ">" aligns its column to the right.

    On a narrow terminal only the columns with long cells wrap.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    grid = Table(box=None, pad_edge=False, show_header=header, header_style="bold")
    for i, heading in enumerate(headings):
        if heading.startswith(">"):
            grid.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            short = all(len(cell) <= _SHORT_CELL for row in cells for cell in row[i : i + 1])
            grid.add_column(heading, overflow="fold", no_wrap=short)
    for row in cells:
        grid.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n")


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """A bar on the terminal, below whatever is printed. Call the result after each item."""
    if total < 2 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True, markup=False, highlight=False),
        redirect_stdout=sys.stdout.isatty(),
    ) as display:
        task = display.add_task("", total=total)
        yield lambda: display.advance(task)


def bar(share: float, width: int = 20) -> str:
    whole, part = divmod(round(8 * width * min(max(share, 0), 1)), 8)
    if not sys.stdout.encoding.lower().startswith("utf"):
        return "#" * whole
    return ("█" * whole + _EIGHTHS[part]).rstrip()


def shortened(name: str, width: int = 48) -> str:
    """Converters make long names that differ at the end."""
    return name if len(name) <= width else "…" + name[1 - width :]


def protect(output: Path | None, inputs: Iterable[Path | None]) -> None:
    if output is not None and output.exists():
        for path in inputs:
            if path is not None and path.exists() and output.samefile(path):
                raise InvalidValueError(f"{output} is an input; write to another file")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidValueError(f"cannot write {path}: {error.strerror or error}") from error
