"""A server in a thread of the tests' process, on loopback."""

import contextlib
import socket
import threading
import time

import httpx
import openai
import pytest

from lcattn.engine.config import EngineArgs
from lcattn.engine.engine import Engine
from lcattn.engine.runner.model_runner import ModelRunner
from lcattn.server import app

KEY = "sesame-key"
HI = [{"role": "user", "content": "Hi <|end|> é"}]
CHAT = {"model": "tiny", "messages": HI}
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "n": 4}
CHAT_URL, URL = "/v1/chat/completions", "/v1/completions"


class Served:
    """It compiles as it goes."""

    def __init__(self, model, **options):
        args = EngineArgs(**{"backend": "xla", "progress": False, "max_model_len": 2048} | options)
        self.engine = Engine(model, args)
        settings = app.Settings(
            names=["tiny", "org/tiny"], api_keys=[KEY, "other-key"], reasoning_parser="think"
        )
        self.server, self._socket = (
            app.Server(self.engine, settings),
            socket.create_server(("127.0.0.1", 0)),
        )
        self.address = self._socket.getsockname()
        url = "http://{}:{}".format(*self.address)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self.server.run_on, args=[self._socket])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ModelRunner, "compile_ahead", lambda *_: None)
            thread.start()
            try:
                yield self
            finally:
                self.server.should_exit = True
                thread.join()

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"lcattn_{name}"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
