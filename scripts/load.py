#!/usr/bin/env python3
"""Load an OpenAI-compatible server, and report time to first token and throughput.

    scripts/load.py http://127.0.0.1:8080 --clients 1,8,32 --json

Each client streams completions one after another. Prompts are random words of mixed lengths, the same for
every server, and none shares a prefix with another. It needs only the standard library, and speaks HTTP
itself, because a client library costs more per token than the server that is being measured.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

_WORDS = (
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work night point home water room"
)
_CALIBRATION_WORDS = 64


class RequestError(Exception):
    """The server refused a request, or ended it with an error."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = None

    async def body_pieces(self, path: str, request: dict[str, Any] | None = None) -> AsyncIterator[bytes]:
        """A response's body as it arrives. Closing the generator drops the connection."""
        url = urlsplit(self.url)
        secure = url.scheme == "https"
        port = url.port or (443 if secure else 80)
        reader, writer = await asyncio.open_connection(url.hostname, port, ssl=secure)
        try:
            body = b"" if request is None else json.dumps(request).encode()
            lines = [
                f"{'POST' if body else 'GET'} {url.path.rstrip('/').removesuffix('/v1')}{path} HTTP/1.1",
                f"Host: {url.netloc}",
                "Connection: close",
                "Content-Type: application/json",
                f"Content-Length: {len(body)}",
                *([f"Authorization: Bearer {self.api_key}"] if self.api_key else []),
            ]
            writer.write("\r\n".join([*lines, "", ""]).encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if (status := int(head.split()[1])) != 200:
                raise RequestError(f"{status}: {(await reader.read(500)).decode(errors='replace')}")
            if b"transfer-encoding: chunked" in head:
                while size := int(await reader.readuntil(b"\r\n"), 16):
                    yield (await reader.readexactly(size + 2))[:-2]
            else:
                while piece := await reader.read(1 << 16):
                    yield piece
        finally:
            writer.close()

    async def fetch(self, path: str, request: dict[str, Any] | None = None) -> bytes:
        return b"".join([piece async for piece in self.body_pieces(path, request)])

    async def chunks(self, request: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """The chunks of a streamed completion."""
        request = request | {"stream": True, "stream_options": {"include_usage": True}}
        rest = b""
        async with aclosing(self.body_pieces("/v1/completions", request)) as pieces:
            async for piece in pieces:
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line[len(b"data: ") :].decode())
                        if "error" in chunk:
                            raise RequestError(json.dumps(chunk["error"]))
                        yield chunk


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    seconds: float
    prompt_tokens: int | None
    tokens: int


def random_words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=count))


async def time_request(endpoint: Endpoint, request: dict[str, Any]) -> Timing:
    start = time.perf_counter()
    first, pieces, usage, finished = None, 0, {}, False
    async for chunk in endpoint.chunks(request):
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            first = first or time.perf_counter()
            finished = finished or choice.get("finish_reason") is not None
            pieces += not finished or bool(choice["text"])
    if first is None or not finished:
        raise RequestError("The stream ended with no finish reason.")
    # A server that reports no usage in a stream sends a chunk for each token.
    tokens = usage.get("completion_tokens", pieces)
    return Timing(first - start, time.perf_counter() - start, usage.get("prompt_tokens"), tokens)


async def run_level(endpoint: Endpoint, clients: int, requests: Iterator[dict[str, Any]]) -> dict[str, Any]:
    timings: list[Timing] = []
    errors: list[str] = []

    async def client() -> None:
        for request in requests:
            try:
                timings.append(await time_request(endpoint, request))
            except (RequestError, OSError, EOFError) as error:
                errors.append(str(error))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - start
    if not timings:
        raise RequestError(f"Every request failed. The first: {errors[0]}")
    firsts = sorted(timing.first_token_seconds for timing in timings)
    prompts = [timing.prompt_tokens for timing in timings if timing.prompt_tokens is not None]
    tokens = sum(timing.tokens for timing in timings)
    return {
        "clients": clients,
        "requests": len(timings),
        "failed": len(errors),
        "errors": sorted(set(errors))[:5],
        "seconds": seconds,
        "prompt_tokens": sum(prompts) if prompts else None,
        "generated_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "first_token_median_seconds": statistics.median(firsts),
        "first_token_p95_seconds": firsts[int(0.95 * len(firsts))],
    }


async def measure(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    endpoint = Endpoint(arguments.url, arguments.api_key)
    model = arguments.model or json.loads(await endpoint.fetch("/v1/models"))["data"][0]["id"]
    base = {"model": model, "temperature": 0, "ignore_eos": True, "max_tokens": arguments.max_tokens}
    base |= arguments.extra
    # This also warms the server up.
    sample = {"prompt": random_words(random.Random(0), _CALIBRATION_WORDS), "max_tokens": 2}
    usage = json.loads(await endpoint.fetch("/v1/completions", base | sample))["usage"]
    words_per_token = _CALIBRATION_WORDS / usage["prompt_tokens"]

    levels = []
    for clients in arguments.clients:
        rng = random.Random(f"{arguments.seed} {clients}")
        mix = arguments.prompt_tokens
        lengths = [mix[index % len(mix)] for index in range(clients * arguments.rounds)]
        rng.shuffle(lengths)
        prompts = [random_words(rng, max(1, round(length * words_per_token))) for length in lengths]
        levels.append(await run_level(endpoint, clients, (base | {"prompt": prompt} for prompt in prompts)))
        print(_as_text(levels[-1]), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    return levels


def _as_text(level: dict[str, Any]) -> str:
    return (
        f"{level['clients']:>3} clients: {level['tokens_per_second']:>9,.1f} tokens/s; first token in "
        f"{level['first_token_median_seconds'] * 1e3:,.0f} ms (median), "
        f"{level['first_token_p95_seconds'] * 1e3:,.0f} ms (95th percentile); "
        f"{level['requests']} requests, {level['failed']} failed"
    )


def _counts(text: str) -> list[int]:
    counts = [int(part) for part in text.split(",")]
    if min(counts) < 1:
        raise ValueError(text)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="such as http://127.0.0.1:8080, with or without /v1")
    parser.add_argument("--clients", type=_counts, default="1,8,32", help="a run for each (%(default)s)")
    parser.add_argument(
        "--prompt-tokens", type=_counts, default="16,64,256,512", help="the mix (%(default)s)"
    )
    parser.add_argument("--max-tokens", type=int, default=128, help="in each reply (%(default)s)")
    parser.add_argument("--rounds", type=int, default=4, help="requests for each client (%(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="a server that has seen one has it cached")
    parser.add_argument("--model", help="by default, the first that the server lists")
    parser.add_argument("--api-key", default=os.environ.get("ROWSPLIT_API_KEY"))
    parser.add_argument("--extra", type=json.loads, default={}, metavar="JSON", help="more request fields")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    try:
        levels = asyncio.run(measure(arguments))
    except (RequestError, OSError, EOFError) as error:
        print(f"{arguments.url}: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        workload = {
            name: getattr(arguments, name) for name in ("prompt_tokens", "max_tokens", "rounds", "seed")
        }
        print(json.dumps(workload | {"levels": levels}))
    return int(any(level["failed"] for level in levels))


if __name__ == "__main__":
    sys.exit(main())
