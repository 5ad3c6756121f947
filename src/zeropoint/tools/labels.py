"""Class names, from label files as people have them."""

import contextlib
import itertools
import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from zeropoint.errors import InvalidValueError

from .misfit import MisfitError

_INDEXED = re.compile(r'"?(\d{1,9})(?:\.0)?"?(?:\s*[:,;=)]|\.?\s)\s*(.*)')
_HEADER = re.compile(r'"?(index|idx|id|class(.?id)?)"?[,;\t]', re.IGNORECASE)
_IMAGENET_CLASSES = 1000
_BACKGROUND = ("background", "unlabeled", "???", "")


@dataclass(frozen=True)
class Labels:
    file: str
    #: The names by class. Those of a plain list count from 0; a blank line holds a place.
    names: dict[int, str]
    #: Whether they came with the model. Nobody asked for those, so they never cause an error.
    embedded: bool = False

    @classmethod
    def read(cls, path: Path) -> "Labels":
        """One name a line, each perhaps after its index; or a JSON list or object."""
        try:
            text = path.read_text(encoding="utf-8-sig")
            names = _from_json(text) if path.suffix.lower() == ".json" else _from_lines(text)
        except OSError as error:
            raise InvalidValueError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InvalidValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except ValueError as error:
            raise InvalidValueError(f"{path} is not a list of labels: {error}") from error
        if not names:
            raise InvalidValueError(f"{path} holds no labels")
        return cls(path.name, names)

    @classmethod
    def of_model(cls, path: Path) -> "Labels | None":
        """The one text file in the zip archive that a .tflite file with metadata ends with."""
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            (member,) = (info for info in archive.infolist() if info.filename.endswith(".txt"))
            # The format stores its files as they are, so none can unpack to a great size.
            if member.compress_type == zipfile.ZIP_STORED:
                names = _from_lines(archive.read(member).decode("utf-8-sig"))
                return cls(member.filename, names, embedded=True) if names else None
        return None

    def fitted(self, classes: int) -> dict[int, str]:
        """The names for a model with this many classes. A list that is one off is all wrong."""
        lowest, highest = min(self.names), max(self.names)
        has_gaps = highest - lowest + 1 > len(self.names)
        if (has_gaps or lowest > 0) and highest < classes:
            return self.names
        listed = [self.names[index] for index in sorted(self.names)]
        if not has_gaps:
            if len(listed) != classes:
                # Blank lines are then no placeholders, but spacing, or the start of a remark.
                paragraph = list(itertools.takewhile(bool, listed))
                listed = paragraph if len(paragraph) == classes else list(filter(None, listed))
            # ImageNet models and their lists come with and without a first class for background.
            if (len(listed), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
                listed.insert(0, "background")
            elif len(listed) == classes + 1 and _is_background(listed[0]):
                del listed[0]
            if len(listed) == classes:
                return dict(enumerate(listed))
        if self.embedded:
            return {}
        held = f"labels up to index {highest}" if has_gaps else f"{len(listed)} labels"
        raise MisfitError(f"{self.file} has {held}, but the model has {classes} classes")

    def of_objects(self) -> dict[int, str]:
        """The names for a detector, whose class 0 is the first object and not the background."""
        if 0 in self.names and not _is_background(self.names[0]):
            return self.names
        return {index - 1: name for index, name in self.names.items() if index}


def _is_background(name: str) -> bool:
    return name.strip("_").lower() in _BACKGROUND


def _from_lines(text: str) -> dict[int, str]:
    if braced := re.fullmatch(r"\s*\{(.*)\}\s*", text, re.DOTALL):  # A Python dict, printed.
        text = braced[1]
    lines = [line.strip().rstrip(",;") for line in text.rstrip().splitlines()]
    if lines and _HEADER.match(lines[0]):
        del lines[0]
    if not any(lines[1::2]):  # Double spacing, as CR CR LF gives.
        lines = lines[::2]
    matches = [_INDEXED.fullmatch(line) for line in lines if line]
    indexed = {int(match[1]): match[2] for match in matches if match}
    # Names may begin with numbers too, as in "20 km/h", but those do not count from the start.
    if indexed and len(indexed) == len(matches) and min(indexed) <= 1:
        return _unquoted(indexed.items())
    return _unquoted(enumerate(lines))


def _unquoted(names: Iterable[tuple[int, str]]) -> dict[int, str]:
    return {index: re.sub(r"""^(["'])(.*)\1$""", r"\2", name) for index, name in names}


def _from_json(text: str) -> dict[int, str]:
    """Keras lists each class as [WordNet id, name]; Hugging Face keeps them under "id2label"."""
    content = json.loads(text)
    if isinstance(content, list):
        content = dict(enumerate(content))
    if not isinstance(content, dict) or not isinstance(content.get("id2label", {}), dict):
        raise ValueError("expected a list of names, or an object from index to name")
    return {
        int(index): " ".join(map(str, name)) if isinstance(name, list) else str(name)
        for index, name in content.get("id2label", content).items()
    }
