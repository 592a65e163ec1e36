"""Tool calls written as JSON: `{"name": ..., "arguments": {...}}`, alone or in Mistral's list.

Invariant: arguments pass through as the model wrote them, and nothing is emitted before a call's name.
"""

import json
from collections.abc import Container

from rowsplit.text.replies.deltas import DeltaWriter
from rowsplit.text.replies.scanner import Reading, Scanner, Sink


def stream_string_rest(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Pass on a JSON string whose opening quote has been read, with its closing quote."""
    while marker := (yield from scanner.stream_through(sink, '"', "\\")):
        sink(marker)
        if marker == '"':
            return
        sink((yield from scanner.take('"', "\\")) or "")


def stream_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Pass on one JSON value. Brackets are only counted, and a tag outside a string ends a broken one."""
    yield from scanner.space()
    depth = 0
    while True:
        yield from scanner.stream_before(sink, *'"{}[]<', *("" if depth else ","))
        marker = yield from scanner.take(*'"{[', *("}]" if depth else ""))
        if marker is None:
            return
        sink(marker)
        if marker == '"':
            yield from stream_string_rest(scanner, sink)
        else:
            depth += 1 if marker in "{[" else -1
        if not depth:
            return


def _read_string(scanner: Scanner) -> Reading[str | None]:
    if not (yield from scanner.take_after_space('"')):
        return None
    parts = ['"']
    yield from stream_string_rest(scanner, parts.append)
    try:
        return str(json.loads("".join(parts), strict=False))
    except ValueError:
        return None


def read_json_call(scanner: Scanner, out: DeltaWriter, names: Container[str] | None = None) -> Reading[None]:
    """Read one call. With `names`, an object that names something else is no call."""
    if not (yield from scanner.take_after_space("{")):
        return
    named = has_arguments = False
    early: list[str] = []
    while (key := (yield from _read_string(scanner))) and (yield from scanner.take_after_space(":")):
        yield from scanner.space()
        if key == "name" and not named:
            name = yield from _read_string(scanner)
            if not name or (names is not None and name not in names):
                return
            out.begin_call(name)
            out.arguments("".join(early))
            named = True
        elif key in ("arguments", "parameters") and not has_arguments:
            sink: Sink = out.arguments if named else early.append
            has_arguments = True
            if (yield from scanner.peek()) == '"':
                # Models that have seen OpenAI's wire format put the object inside a string.
                sink((yield from _read_string(scanner)) or "{}")
            elif (yield from scanner.take("null")):
                sink("{}")
            else:
                yield from stream_value(scanner, sink)
        elif named or key in ("type", "id"):
            yield from stream_value(scanner, lambda _: None)
        else:
            return
        if not (yield from scanner.take_after_space(",")):
            break
    yield from scanner.take_after_space("}")
    if named and not has_arguments:
        out.arguments("{}")


def read_mistral_calls(scanner: Scanner, out: DeltaWriter, several: bool) -> Reading[None]:
    """What follows `[TOOL_CALLS]`: a list of calls, or in later models `name[ARGS]{...}`."""
    if (yield from scanner.take_after_space("[")):
        yield from read_json_call(scanner, out)
        while several and (yield from scanner.take_after_space(",")):
            yield from read_json_call(scanner, out)
        yield from scanner.take_after_space("]")
        return
    name = yield from scanner.read_before("[", " ", "\n")
    if (yield from scanner.take("[CALL_ID]")):
        yield from scanner.read_before("[")
    if name and (yield from scanner.take("[ARGS]")):
        out.begin_call(name)
        yield from stream_value(scanner, out.arguments)
