"""`lcattn serve`."""

import contextlib
import dataclasses
import ipaddress
import logging
import os
import signal
import socket
import warnings
from typing import Annotated

from typer import Option

from lcattn.checkpoints.text.chat_template import ChatOptions
from lcattn.checks import whole_number
from lcattn.cli import options
from lcattn.engine.engine import Engine

KEY_VARIABLE = "LCATTN_API_KEY"


def serve(
    *,
    model_tag: options.ModelTag = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help=f"A key that clients may send; repeatable, or {KEY_VARIABLE}."),
    ] = None,
    allow_anyone: Annotated[
        bool, Option("--allow-anyone", help="Listen beyond loopback with no key.")
    ] = False,
    share_cache_across_users: Annotated[
        bool, Option("--share-cache-across-users", help="Reuse pages whatever a request's user.")
    ] = False,
    shutdown_timeout: Annotated[
        int, Option(help="The seconds that open requests get after SIGTERM.")
    ] = 60,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name for clients; repeatable.")
    ] = None,
    chat: options.Chat,
    parsers: options.Parsers,
    model: options.Model,
    attention: options.Attention,
    cache: options.Cache,
    deterministic: options.Deterministic = False,
    processes: options.Hosts,
) -> None:
    """Serve a model through OpenAI's API."""
    try:
        from lcattn.server.app import Server, Settings
    except ModuleNotFoundError as error:
        raise ValueError(f"the server needs {error.name}; install lcattn[serve]") from None
    if processes != options.Hosts():
        raise ValueError(
            "the server runs on one host; leave out --coordinator, --num-processes and --process-id"
        )
    keys = [key.strip() for key in api_key or filter(None, [os.environ.get(KEY_VARIABLE)])]
    if not all(keys):
        raise ValueError("--api-key is empty; give a key, or leave it out")
    name = model.name(model_tag)
    settings = Settings(
        names=served_model_name or [name],
        api_keys=keys,
        share_cache_across_users=share_cache_across_users,
        shutdown_timeout=whole_number("--shutdown-timeout", shutdown_timeout, 1),
        chat=ChatOptions(**chat.arguments()),
        **vars(parsers),
    )
    args = model.options(pattern=attention.pattern(), deterministic=deterministic, **vars(cache))
    with _listen(host, port) as listener:
        address, port, *_ = listener.getsockname()
        if not (keys or allow_anyone or ipaddress.ip_address(address).is_loopback):
            raise ValueError(
                f"anyone who can reach {address} could use this server; set --api-key or "
                f"{KEY_VARIABLE}, or pass --allow-anyone"
            )
        engine = Engine(name, args)
        if args.max_model_len is None:
            args = dataclasses.replace(args, max_model_len=engine.planner.longest_to_serve())
            engine = Engine(name, args)
        server = Server(engine, settings)
        _configure_process()
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving {settings.names[0]} at http://{shown}:{port}/v1", flush=True)
        server.run_on(listener)


def _listen(host: str, port: int) -> socket.socket:
    whole_number("--port", port, 0, 65535)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port} ({error}); choose another --host or --port"
        ) from None
    return listener


def _configure_process() -> None:
    import resource  # Windows has none, and runs the other commands.

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("lcattn.server").setLevel(logging.INFO)
    # Python would remember each different text, and clients choose part of these.
    warnings.filterwarnings("always", module="lcattn.checkpoints")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each connection takes one.
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # After draining, uvicorn raises the signal again. That must not wait for a model to load.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
