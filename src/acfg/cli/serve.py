"""`acfg serve`."""

import ipaddress
import logging
import os
import signal
import socket
from asyncio import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from acfg.cli import options as o
from acfg.cli.guidance import MENU, Selection
from acfg.cli.prompts import Chat
from acfg.cli.samplers import AUTHORS, SAMPLER_LIST, samplers_of, suggest_authors_sampler, with_authors_sampler
from acfg.cli.terminal import note
from acfg.method.options import Menu
from acfg.server.config import Config
from acfg.util.checks import check_integer, missing_extra

SEED: o.Flags = {"seed": o.flag(int, "For requests without one.  [default: a new one for each that samples]")}


@o.sharing(o.MODEL | MENU | o.SAMPLER | SAMPLER_LIST | AUTHORS | SEED | o.BATCH)
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    name: Annotated[str | None, Option(help="The model's name in the API.  [default: as --model]")] = None,
    api_key: Annotated[str | None, Option(envvar="ACFG_API_KEY", help="Require this bearer token.")] = None,
    max_tokens: Annotated[
        int, Option(help="The longest answer. A larger max_tokens gets --length.")
    ] = Config.max_tokens,
    max_prompt_tokens: Annotated[int, Option(help="The longest prompt.")] = Config.max_prompt_tokens,
    max_body_bytes: Annotated[int, Option(help="The largest request.")] = Config.max_body_bytes,
    max_queue: Annotated[int, Option(help="The most answers in progress or waiting.")] = Config.max_queue,
    chat: Chat = None,
    ignore_tools: Annotated[bool, Option("--ignore-tools", help="Reply without any tools that are offered.")] = False,
    parse_special_tokens: Annotated[
        bool,
        Option("--parse-special-tokens", help="Read special tokens in a completion's prompt as such, not as text."),
    ] = False,
    drain_seconds: Annotated[int, Option(help="After SIGTERM, how long requests in progress may take.")] = 30,
    log_requests: Annotated[bool, Option(help="Write a line for each request, without its text.")] = True,
    **flags: Any,
) -> None:
    """Serve the model through an OpenAI-compatible API. Guidance and sampler flags are each request's defaults."""
    check_integer("port", port, low=0, high=65535)
    check_integer("drain_seconds", drain_seconds, low=0)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("acfg serve", "FastAPI, uvicorn and prometheus-client", "serve")
    limits = max_tokens, max_prompt_tokens, max_body_bytes, max_queue
    selection = Selection(flags, offers_all=True)
    config = Config(name, Menu(), o.sampling_settings(flags), api_key, *limits, chat=chat, ignore_tools=ignore_tools)
    batch = o.batch_options(flags)

    import uvicorn

    from acfg.method.user_code import calls_in_progress
    from acfg.models.memory import keep_freed_pages
    from acfg.server.app import create_app
    from acfg.server.engine import Engine

    with ExitStack() as stack:
        listener = stack.enter_context(_bind(host, port))
        config = replace(config, menu=selection.menu(), samplers=samplers_of(flags))  # this loads the weak models
        engine = stack.enter_context(Engine(o.load_model(flags), config.max_queue, **batch))
        sampler = with_authors_sampler(config.sampler, flags, engine.model)
        config = replace(config, sampler=sampler, parse_special_tokens=parse_special_tokens)
        keep_freed_pages()
        app = create_app(engine, config)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            note("Anyone who can reach this address can use the model: set --api-key or ACFG_API_KEY.")
        # After draining, uvicorn raises the signal again for the handler that it found. This one makes that exit 0.
        options = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=drain_seconds
        )
        server = uvicorn.Server(options)
        _set_up_logs(log_requests)
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{address}]" if ":" in address else address
        note(f"Serving {name or engine.model.name} at http://{shown}:{port}/v1")
        suggest_authors_sampler(config.sampler, flags, engine.model)  # after the address, which scripts wait for
        server.run([listener])
    if engine.thread.is_alive() or calls_in_progress:  # an orderly exit could wait for it, or crash under it
        note("A step is still running, and is abandoned.")
        os._exit(0)


def _set_up_logs(log_requests: bool) -> None:
    from acfg.server.monitor import request_log

    if log_requests:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        request_log.addHandler(handler)
        request_log.setLevel(logging.INFO)
    # When the time to drain is up, uvicorn says how many requests it cancels. Their tracebacks add nothing.
    logging.getLogger("uvicorn.error").addFilter(
        lambda line: not line.exc_info or line.exc_info[0] is not CancelledError
    )


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
