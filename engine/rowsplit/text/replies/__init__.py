"""Reasoning, tool calls and JSON in a chat, from the request's messages to the deltas of its reply.

prompt_ids, spec = prepare_chat(template, messages, tools=tools, tool_choice="auto")
constraint = GrammarCompiler(tokenizer).constraint(spec)  # rowsplit.text.grammar; may be None
stream, parser = TextStream(tokenizer, keep=spec.markers), ReplyParser(spec)
for token in sampled:
    deltas = parser.push(stream.push(token))
deltas = parser.push(stream.flush()) + parser.flush()
"""

from rowsplit.text.replies.deltas import Content, Delta, Reasoning, ToolCallDelta
from rowsplit.text.replies.parser import ReplyParser
from rowsplit.text.replies.request import prepare_chat
from rowsplit.text.replies.spec import ReplySpec

__all__ = ["Content", "Delta", "Reasoning", "ReplyParser", "ReplySpec", "ToolCallDelta", "prepare_chat"]
