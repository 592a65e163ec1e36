"""A chat reply as one text, for callers that take no deltas.

Most models write their reasoning between `<think>` and `</think>` themselves. Harmony names channels in
control tokens instead, so its replies are put into that form.
"""

from collections.abc import Iterable

from rowsplit.text.chat import ChatTemplate
from rowsplit.text.replies.deltas import Content, Delta, Reasoning
from rowsplit.text.replies.families import THINK, detect_family
from rowsplit.text.replies.parser import ReplyParser
from rowsplit.text.replies.spec import ReplySpec
from rowsplit.text.stream import TextStream


def plain_stream(template: ChatTemplate) -> TextStream:
    family = detect_family(template.source or "")
    if family.name == "harmony":
        return _ParsedStream(template, ReplySpec(family))
    return TextStream(template.tokenizer)


class _ParsedStream(TextStream):
    def __init__(self, template: ChatTemplate, spec: ReplySpec) -> None:
        super().__init__(template.tokenizer, keep=spec.markers)
        self._parser = ReplyParser(spec)
        self._is_reasoning = False

    def push(self, token: int) -> str:
        return self._joined(self._parser.push(super().push(token)))

    def flush(self) -> str:
        return self._joined(self._parser.push(super().flush()) + self._parser.flush())

    def _joined(self, deltas: Iterable[Delta]) -> str:
        text = ""
        for delta in deltas:
            if isinstance(delta, Content | Reasoning):
                if isinstance(delta, Reasoning) != self._is_reasoning:
                    text += THINK[self._is_reasoning]
                    self._is_reasoning = not self._is_reasoning
                text += delta.text
        return text
