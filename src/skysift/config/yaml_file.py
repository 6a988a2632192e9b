"""YAML files of settings, with errors that name the line.

Every value stays text, for the parser of its key to read as it reads the command line. YAML's own
guesses would make 1e-6 text, 01:30:00 the number 5400, and the queue `no` false.
"""

import difflib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from skysift.config.options import PathLike, parsed
from skysift.errors import InputError, NotFoundError, SkysiftError

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
MOST_GROWTH = 1_000_000  # characters that a file may gain when its aliases are written out


class Section(dict[str, Any]):
    """A mapping that knows where its keys stand. Values are text, None, lists and sections."""

    def __init__(self, file: PathLike, line: int) -> None:
        self.file, self.line = file, line
        self.lines: dict[str, int] = {}

    def error(self, key: str | None, text: str) -> InputError:
        return _error(self.file, self.lines.get(key or "", self.line), text)

    def value(self, key: str, parse: Callable[[Any], Any]) -> Any:
        """`parse` raises ValueError with what it expected, as those in `options` do."""
        try:
            return parsed(key, parse, self.get(key))
        except SkysiftError as error:
            raise self.error(key, str(error)) from None

    def parsed(
        self, parsers: Mapping[str, Callable[[Any], Any]], what: str, synonyms: Mapping[str, str] = {}
    ) -> dict[str, Any]:
        """The values that are not empty. An unknown key is refused, and `synonyms` help to name its fix."""
        for key in self:
            if key not in parsers:
                known = {word: name for word, name in synonyms.items() if name in parsers}
                raise self.error(key, f"{what} has no key {key!r}. {suggestion(key, parsers, known)}")
        return {key: self.value(key, parsers[key]) for key, value in self.items() if value is not None}


def suggestion(word: str, choices: Iterable[str], synonyms: Mapping[str, str] = {}) -> str:
    """A sentence that names the likely fix of a word, or else all the choices."""
    meanings = {**synonyms, **{choice: choice for choice in choices}}
    if close := difflib.get_close_matches(word.lower(), meanings, 1, 0.65):
        return f"Did you mean {meanings[close[0]]!r}?"
    return f"Choose from {', '.join(choices)}."


def read_yaml(file: PathLike) -> Section:
    try:
        root = yaml.compose(data := Path(file).read_bytes(), yaml.SafeLoader)
        if root and _written_out_length(root) > len(data) + MOST_GROWTH:
            raise InputError(
                f"{file} grows by more than {MOST_GROWTH:,} characters when its aliases (*name) are written "
                "out. Use fewer aliases of values that hold aliases themselves."
            )
        settings = root and _plain(root, file)
    except FileNotFoundError:
        raise NotFoundError(f"{file} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Name a YAML file.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{file} is not UTF-8 text, at byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(file, error) from None
    except RecursionError:
        raise InputError(f"{file} is nested without end. Remove the alias that refers to itself.") from None
    if not isinstance(settings, Section):
        raise _error(file, 1, "expected lines of `key: value`, with a space after each colon.")
    return settings


def _written_out_length(root: yaml.Node) -> int:
    """The characters of a document without aliases, counted without building it."""

    @functools.cache  # an alias is the very node of its anchor
    def length(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + len(", ")
        children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
        return sum(map(length, children)) + len("[], ")

    return length(root)


def _plain(node: yaml.Node, file: PathLike) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, file) for item in node.value]
    section, inherited = Section(file, node.start_mark.line + 1), []
    for key, value in node.value:
        line, plain = key.start_mark.line + 1, _plain(value, file)
        parents = plain if isinstance(plain, list) else [plain]
        if key.tag == _MERGE and all(isinstance(parent, Section) for parent in parents):
            inherited += parents
        elif not isinstance(key, yaml.ScalarNode):
            raise _error(file, line, "a key must be a word. Put quotes around a value that starts with {.")
        elif key.value in section:
            raise _error(file, line, f"{key.value} is on line {section.lines[key.value]} too. Keep only one.")
        else:
            section[key.value], section.lines[key.value] = plain, line
    for parent in inherited:
        for name in [name for name in parent if name not in section]:
            section[name], section.lines[name] = parent[name], parent.lines[name]
    return section


def _syntax_error(file: PathLike, error: yaml.MarkedYAMLError) -> InputError:
    problem = " ".join(filter(None, (error.context, error.problem)))
    unclosed = any(word in problem for word in ("quoted", "simple key", "flow"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    if "'\\t'" in problem:
        fix = "Use spaces, not tabs."
    elif "single document" in problem:
        fix = "Remove the `---` line."
    else:
        fix = "Check the indentation and the space after each colon, and quote text that holds : # * or {."
    return _error(file, mark.line + 1 if mark else 1, f"this is not valid YAML ({problem}). {fix}")


def _error(file: PathLike, line: int, text: str) -> InputError:
    return InputError(f"{file}, line {line}: {text}")
