"""`/tokenize` and `/detokenize`.

OpenAI has neither, so each takes both llama-server's and vLLM's fields, with that server's defaults, and
answers with the keys of both.
"""

from typing import Any

from rowsplit.server import limits
from rowsplit.server.body import Fields
from rowsplit.server.orders import OrderDesk
from rowsplit.server.parameters import token_ids
from rowsplit.text.tokenizer import Tokenizer


def tokenize(desk: OrderDesk, fields: Fields) -> dict[str, Any]:
    tokenizer, with_pieces = desk.tokenizer, fields.flag("with_pieces")
    if "messages" in fields:
        ids, _, _ = desk.conversation(fields)
    else:
        as_vllm = "prompt" in fields
        name = "prompt" if as_vllm else "content"
        if len(text := fields.required(name, str)) > limits.TOKENIZE_CHARS:
            fields.refuse(name, f"has {len(text)} characters and may have {limits.TOKENIZE_CHARS}")
        bos = fields.flag("add_special", fields.flag("add_special_tokens", as_vllm))
        special = fields.flag("parse_special", True)
        fields.refuse_rest()
        ids = tokenizer.encode(text, bos=bos and tokenizer.add_bos, special=special)
    tokens = [{"id": token, "piece": _piece(tokenizer, token)} for token in ids] if with_pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": desk.context}


def detokenize(desk: OrderDesk, fields: Fields) -> dict[str, Any]:
    if "tokens" not in fields:
        fields.refuse("tokens", "is missing; give a list of token ids")
    ids = token_ids(fields, "tokens")
    fields.refuse_rest()
    text = desk.tokenizer.decode(ids, special=True)
    return {"content": text, "prompt": text}


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
