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
from acfg.cli.guidance import GUIDANCE_MENU, GuidanceFlags
from acfg.cli.samplers import AUTHORS_FLAG, SAMPLER_LIST, build_samplers, suggest_authors_sampler, with_authors_sampler
from acfg.cli.terminal import note
from acfg.method.options import Menu
from acfg.server.config import Config
from acfg.util.checks import check_integer, missing_extra

SEED: o.Flags = {"seed": o.flag(int, "The seed for requests that give none.  [default: random, or 0 at temperature 0]")}


@o.with_flags(o.MODEL | GUIDANCE_MENU | o.SAMPLER | SAMPLER_LIST | AUTHORS_FLAG | SEED | o.BATCH)
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on. 0 picks a free port.")] = 8000,
    name: Annotated[str | None, Option(help="The model's name in the API.  [default: same as --model]")] = None,
    api_key: Annotated[str | None, Option(envvar="ACFG_API_KEY", help="Require this bearer token.")] = None,
    max_tokens: Annotated[
        int, Option(help="The maximum answer length. A request with a larger max_tokens gets --length tokens.")
    ] = Config.max_tokens,
    max_prompt_tokens: Annotated[int, Option(help="The maximum prompt length.")] = Config.max_prompt_tokens,
    max_body_bytes: Annotated[int, Option(help="The maximum size of a request.")] = Config.max_body_bytes,
    max_queue: Annotated[int, Option(help="The limit on running and waiting answers.")] = Config.max_queue,
    chat: o.Chat = None,
    ignore_tools: Annotated[
        bool, Option("--ignore-tools", help="Accept requests with tools, and ignore them.")
    ] = False,
    parse_special_tokens: Annotated[
        bool,
        Option("--parse-special-tokens", help="Parse special tokens in completion prompts. Otherwise they are text."),
    ] = False,
    drain_seconds: Annotated[int, Option(help="How long to wait for running requests after SIGTERM.")] = 30,
    log_requests: Annotated[
        bool, Option(help="Log each request, without its text.  [default: on]", show_default=False)
    ] = True,
    **flags: Any,
) -> None:
    """Serve the model through an OpenAI-compatible API. Guidance and sampler flags set the requests' defaults."""
    check_integer("port", port, low=0, high=65535)
    check_integer("drain_seconds", drain_seconds, low=0)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("acfg serve", "FastAPI, uvicorn and prometheus-client", "serve")
    limits = max_tokens, max_prompt_tokens, max_body_bytes, max_queue
    selection = GuidanceFlags(flags, offers_all=True)
    config = Config(name, Menu(), o.sampling_settings(flags), api_key, *limits, chat=chat, ignore_tools=ignore_tools)
    batch = o.batch_options(flags)

    import uvicorn

    from acfg.method.user_code import calls_in_progress
    from acfg.models.memory import keep_freed_pages
    from acfg.server.app import create_app
    from acfg.server.engine import Engine

    with ExitStack() as stack:
        listener = stack.enter_context(_bind(host, port))
        config = replace(config, menu=selection.menu(), samplers=build_samplers(flags))  # this loads the weak models
        engine = stack.enter_context(Engine(o.load_model(flags, is_quiet=True), config.max_queue, **batch))
        sampler = with_authors_sampler(config.sampler, flags, engine.model)
        config = replace(config, sampler=sampler, parse_special_tokens=parse_special_tokens)
        keep_freed_pages()
        app = create_app(engine, config)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            note("Anyone who can reach this address can use the model: set --api-key or ACFG_API_KEY.")
        options = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=drain_seconds
        )
        server = uvicorn.Server(options)
        _set_up_logs(log_requests)
        # After shutting down, uvicorn sends SIGTERM again to the previous handler. With this one, the status is 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        url_host = f"[{address}]" if ":" in address else address
        note(f"Serving {name or engine.model.name} at http://{url_host}:{port}/v1")
        note(o.describe(engine.model))  # scripts expect the address line first
        suggest_authors_sampler(config.sampler, flags, engine.model)
        server.run([listener])
    if engine.thread.is_alive() or calls_in_progress:  # a normal exit could hang or crash during a step
        note("Exiting although a denoising step is still running.")
        os._exit(0)


def _set_up_logs(log_requests: bool) -> None:
    from acfg.server.monitor import request_log

    if log_requests:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        request_log.addHandler(handler)
        request_log.setLevel(logging.INFO)
    # After --drain-seconds, uvicorn logs how many requests it cancels. Hide their tracebacks.
    logging.getLogger("uvicorn.error").addFilter(
        lambda line: not line.exc_info or line.exc_info[0] is not CancelledError
    )


def _bind(host: str, port: int) -> socket.socket:
    """Open the listening socket. This happens before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
