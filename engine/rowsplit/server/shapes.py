"""OpenAI's objects for a reply, whole or as a stream of chunks.

Invariant: a stream's chunks join to the whole. The common chunk, plain text with no logprobs, is a string
between two fragments that are built once, since it is made for every token.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii
from typing import Any

from rowsplit.server.choice import Score
from rowsplit.server.encoding import to_event
from rowsplit.text.replies import Content, Delta, Reasoning, ToolCallDelta

_Object = dict[str, Any]

_GAP = "\0"
"""Marks the place of the text while the fragments are built."""


class Shape(ABC):
    def __init__(self, id_prefix: str, kinds: tuple[str, str], model: str, count: int, usage: bool) -> None:
        head = {"id": id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._whole_head = head | {"object": kinds[0]}
        self._chunk_head = head | {"object": kinds[1]} | ({"usage": None} if usage else {})
        events = (self._event(index, [Content(_GAP)], (), None) for index in range(count))
        self._fragments = [event.rsplit(encode_basestring_ascii(_GAP), 1) for event in events]

    def chunk(
        self, index: int, deltas: Sequence[Delta], scores: Sequence[Score] = (), finish: str | None = None
    ) -> str:
        if len(deltas) == 1 and type(deltas[0]) is Content and not scores and not finish:
            before, after = self._fragments[index]
            return before + encode_basestring_ascii(deltas[0].text) + after
        return self._event(index, deltas, scores, finish)

    def usage_chunk(self, usage: _Object) -> str:
        return to_event(self._chunk_head | {"choices": [], "usage": usage})

    def whole(self, choices: list[_Object], usage: _Object) -> _Object:
        return self._whole_head | {"choices": choices, "usage": usage}

    @abstractmethod
    def opening(self, index: int) -> str:
        """What a choice's stream starts with, if anything."""

    @abstractmethod
    def choice(
        self, index: int, deltas: Sequence[Delta], scores: Sequence[Score] | None, finish: str | None
    ) -> _Object:
        """One of a whole reply's choices. `scores` is None if they were not asked for."""

    @abstractmethod
    def _event(self, index: int, deltas: Sequence[Delta], scores: Sequence[Score], finish: str | None) -> str:
        """One chunk."""


class ChatShape(Shape):
    def __init__(self, model: str, count: int, usage: bool) -> None:
        super().__init__("chatcmpl-", ("chat.completion", "chat.completion.chunk"), model, count, usage)

    def opening(self, index: int) -> str:
        return self._delta_event(index, {"role": "assistant", "content": ""}, (), None)

    def choice(
        self, index: int, deltas: Sequence[Delta], scores: Sequence[Score] | None, finish: str | None
    ) -> _Object:
        parts = _joined(deltas)
        for call in parts.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in parts else ""} | parts
        logprobs = None if scores is None else _chat_logprobs(scores)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish}

    def _event(self, index: int, deltas: Sequence[Delta], scores: Sequence[Score], finish: str | None) -> str:
        return self._delta_event(index, _joined(deltas), scores, finish)

    def _delta_event(self, index: int, delta: _Object, scores: Sequence[Score], finish: str | None) -> str:
        logprobs = _chat_logprobs(scores) if scores else None
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return to_event(self._chunk_head | {"choices": [choice]})


class TextShape(Shape):
    def __init__(self, model: str, echoes: Sequence[str], usage: bool) -> None:
        super().__init__("cmpl-", ("text_completion", "text_completion"), model, len(echoes), usage)
        self._echoes = echoes

    def opening(self, index: int) -> str:
        return self.chunk(index, [Content(self._echoes[index])]) if self._echoes[index] else ""

    def choice(
        self, index: int, deltas: Sequence[Delta], scores: Sequence[Score] | None, finish: str | None
    ) -> _Object:
        return _text_choice(index, [Content(self._echoes[index]), *deltas], scores, finish)

    def _event(self, index: int, deltas: Sequence[Delta], scores: Sequence[Score], finish: str | None) -> str:
        return to_event(self._chunk_head | {"choices": [_text_choice(index, deltas, scores or None, finish)]})


def _joined(deltas: Sequence[Delta]) -> _Object:
    """The fields of a message, or of a chunk's delta. A call gets its id where it gets its name."""
    parts: _Object = {}
    for name, kind in (("reasoning_content", Reasoning), ("content", Content)):
        if texts := [delta.text for delta in deltas if isinstance(delta, kind)]:
            parts[name] = "".join(texts)
    calls: dict[int, _Object] = {}
    for delta in deltas:
        if isinstance(delta, ToolCallDelta):
            call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += delta.arguments
            if delta.name is not None:
                call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                call["function"]["name"] = delta.name
    return parts | {"tool_calls": list(calls.values())} if calls else parts


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _chat_logprobs(scores: Sequence[Score]) -> _Object:
    def entry(data: bytes, logprob: float) -> _Object:
        return {"token": _spelling(data), "logprob": logprob, "bytes": list(data)}

    content = [entry(s.data, s.logprob) | {"top_logprobs": [entry(*top) for top in s.top]} for s in scores]
    return {"content": content}


def _text_choice(
    index: int, deltas: Sequence[Delta], scores: Sequence[Score] | None, finish: str | None
) -> _Object:
    logprobs = None
    if scores is not None:
        logprobs = {
            "tokens": [_spelling(score.data) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_alternatives(score) for score in scores],
            "text_offset": [score.offset_chars for score in scores],
        }
    text = _joined(deltas).get("content", "")
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _alternatives(score: Score) -> dict[str, float]:
    """The likeliest tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
    alternatives: dict[str, float] = {}
    for data, logprob in (*score.top, (score.data, score.logprob)):
        alternatives.setdefault(_spelling(data), logprob)
    return alternatives
