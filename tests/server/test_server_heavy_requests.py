"""A request that is slow to prepare or large to answer holds up nobody else."""

import asyncio
import errno
import json
import logging
import re
import socket
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from fake_runner import until
from rowsplit.server import connections, limits, main
from rowsplit.server.encoding import _parts, to_json
from rowsplit.server.openai import chat
from server.fake_server import ENDLESS, HELLO, TEMPLATE
from server.real_server import RealServer, eventually
from server.served_model import write_model

ENDLESS_IF_LONG = (
    "{% if messages|length > 100 %}{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    "{% if c.role %}{% endif %}{% endfor %}{% endfor %}{% endfor %}{% endif %}" + TEMPLATE
)
LONG_CHAT = [*HELLO, {"role": "assistant", "content": "Hi"}] * 1000 + HELLO


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)


def send_long_chat(server):
    connection, body = connect(server), json.dumps({"messages": LONG_CHAT})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_slow_renderings_count_in_the_queue_block_nobody_and_end_with_their_clients(start):
    server = start(template=ENDLESS_IF_LONG, max_waiting=6)
    with ExitStack() as clients:
        for _ in range(5):
            clients.enter_context(send_long_chat(server))
        until(lambda: server.metric("requests_waiting") == 5)
        assert server.chat(max_tokens=2, **ENDLESS).usage.completion_tokens == 2
        clients.enter_context(send_long_chat(server))
        until(lambda: server.metric("requests_waiting") == 6)
        with pytest.raises(openai.RateLimitError):
            server.chat()
    until(lambda: server.metric("requests_waiting") == 0)


def test_rendering_and_tokenizing_have_a_deadline(start, monkeypatch):
    monkeypatch.setattr(limits, "PREPARE_SECONDS", 0)
    server = start(template=ENDLESS_IF_LONG)
    with pytest.raises(openai.BadRequestError, match="took over 0 s"):
        server.chat(LONG_CHAT)
    refused = server.http.post("/tokenize", json={"content": "é " * (limits.TOKENIZE_CHARS // 2)})
    assert refused.json()["error"]["code"] == "prompt_too_slow"


def test_a_shutdown_ends_a_rendering(start):
    server = start(template=ENDLESS_IF_LONG)
    with send_long_chat(server) as connection:
        until(lambda: server.metric("requests_waiting") == 1)
        server.service.close()
        assert connection.recv(100).split()[1] == b"503"


def test_health_answers_while_a_large_reply_is_written(start, monkeypatch):
    server, written, write = start(), [], chat.logprob_object

    def ask_health_midway(entry):
        written.append(threading.current_thread().name)
        if len(written) == 100:
            assert server.http.get("/health", timeout=20).status_code == 200
        return write(entry)

    monkeypatch.setattr(chat, "logprob_object", ask_health_midway)
    request = {
        "messages": HELLO,
        "n": 64,
        "logprobs": True,
        "top_logprobs": 20,
        "max_tokens": 3,
        "ignore_eos": True,
    }
    choices = server.http.post("/v1/chat/completions", json=request).json()["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [3] * 64
    assert "rowsplit-http" not in written


def test_a_long_body_is_encoded_a_little_at_a_time():
    def value():
        return {"a": [{}, [], iter(()), {"b": ({"é": n} for n in range(5000))}], "c": None}

    parts = list(_parts(value()))
    assert "".join(parts) == to_json(value())
    assert max(map(len, parts)) < 5000


def test_idle_connections_make_way(start, monkeypatch):
    monkeypatch.setattr(main, "raise_descriptor_limit", lambda: 8)
    server = start()
    server.model.pause()
    with server.client.completions.create(
        model="any", prompt="a", max_tokens=2, stream=True, **ENDLESS
    ) as busy:
        with ExitStack() as clients:
            idle = [clients.enter_context(connect(server)) for _ in range(40)]
            assert server.health()["status"] == "ok"
            assert [connection.recv(1) for connection in idle[:30]] == [b""] * 30
        server.model.resume()
        assert list(busy)[-1].choices[0].finish_reason == "length"


def test_a_lack_of_descriptors_is_logged_once(caplog):
    log = logging.getLogger("accepting")
    log.addFilter(connections.AcceptErrorFilter())
    for message in ["socket.accept() out of system resource\nsocket: 3"] * 1000 + ["Another error"]:
        log.error(message)
    assert [message[:23] for message in caplog.messages] == ["Out of file descriptors", "Another error"]


def test_closing_just_after_a_lack_of_descriptors_logs_no_traceback(caplog, monkeypatch):
    class OutOfDescriptors(socket.socket):
        def accept(self):
            raise OSError(errno.EMFILE, "Too many open files")

    async def serve():
        listening = OutOfDescriptors()
        listening.bind(("127.0.0.1", 0))
        server = await asyncio.get_running_loop().create_server(asyncio.Protocol, sock=listening)
        with socket.create_connection(listening.getsockname()):
            while not caplog.records:
                await asyncio.sleep(0)
        server.close()
        await asyncio.sleep(asyncio.constants.ACCEPT_RETRY_DELAY + 0.1)

    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [connections.AcceptErrorFilter()])
    asyncio.run(serve())
    assert [message[:23] for message in caplog.messages] == ["Out of file descriptors"]


@pytest.mark.portability
def test_a_real_server_bears_them_all_and_still_drains(tmp_path):
    def peak_bytes():
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10
        )

    (template := tmp_path / "slow.jinja").write_text(ENDLESS_IF_LONG)
    flags = ("--devices", "cpu0", "--driver", "reference", "--chat-template", template)
    server = RealServer(write_model(tmp_path / "m.gguf"), tmp_path, *flags, under=("prlimit", "--nofile=128"))
    with closing(server), ExitStack() as clients:
        before = server.wait_for("ok") and peak_bytes()
        request = {"content": "a" * limits.TOKENIZE_CHARS, "with_pieces": True}
        assert server.http.post("/tokenize", json=request).json()["count"] >= limits.TOKENIZE_CHARS
        assert peak_bytes() - before < 400 << 20
        # The server is about to close the oldest idle connection, so the next request must not race for it.
        server.disconnect()
        server.connect(server.url)
        for _ in range(200):
            clients.enter_context(connect(server))
        with ExitStack() as leaving:
            for _ in range(4):
                leaving.enter_context(send_long_chat(server))
            eventually(lambda: server.metric("requests_waiting") == 4)
            assert server.chat(max_tokens=2, **ENDLESS).usage.completion_tokens == 2
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert len(server.log) < 10_000 and "Traceback" not in server.log
