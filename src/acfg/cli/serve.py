"""`acfg serve`."""

import ipaddress
import logging
import os
import signal
import socket
from asyncio import CancelledError
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import note
from acfg.errors import check_integer, missing_extra
from acfg.server.config import Config

SEED: o.Flags = {"seed": o.Flag(int, "The seed for requests that give none.  [default: random, or 0 at temperature 0]")}
CONFIG: o.Flags = {  # each is a field of `Config`
    "name": o.Flag(str, "The model's name in the API.  [default: same as --model]"),
    "max_tokens": o.Flag(int, "The longest answer. A request for more gets --length tokens.", Config.max_tokens),
    "max_prompt_tokens": o.Flag(int, "The maximum prompt length.", Config.max_prompt_tokens),
    "max_body_bytes": o.Flag(int, "The maximum size of a request.", Config.max_body_bytes),
    "max_queue": o.Flag(int, "The limit on running and waiting answers.", Config.max_queue),
    "ignore_tools": o.Flag(bool, "Accept requests with tools, and ignore them.", False),
    "parse_special_tokens": o.Flag(bool, "Parse special tokens in completion prompts. Otherwise they are text.", False),
}


@o.with_flags(CONFIG | o.MODEL | o.GUIDANCE_MENU | o.SAMPLER | o.SAMPLER_LIST | o.AUTHORS | SEED | o.BATCH)
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on. 0 picks a free port.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="ACFG_API_KEY", help="Require this bearer token.")] = None,
    chat: o.Chat = None,
    drain_seconds: Annotated[int, Option(help="How long to wait for running requests after SIGTERM.")] = 30,
    log_requests: Annotated[bool, Option(help="Log each request, without its text.")] = True,
    **flags: Any,
) -> None:
    """Serve the model through an OpenAI-compatible API. Guidance and sampler flags set the requests' defaults."""
    check_integer("port", port, low=0, high=65535)
    check_integer("drain_seconds", drain_seconds, low=0)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise missing_extra("acfg serve", "FastAPI, uvicorn and prometheus-client", "serve")
    options, batch = building.sampling_settings(flags), building.batch_options(flags)
    config = Config(sampler=options, api_key=api_key, chat=chat, **{name: flags[name] for name in CONFIG})

    import uvicorn

    from acfg.method.user_code import calls_in_progress
    from acfg.models.memory import keep_freed_pages
    from acfg.server.app import create_app
    from acfg.server.engine import Engine

    with _bind(host, port) as listener:
        samplers, menu, model = building.samplers(flags), building.guidance_menu(flags), building.load_model(flags)
        options, advice = building.with_authors_sampler(options, flags, model)
        engine = Engine(model, config.max_queue, **batch)
        app = create_app(engine, replace(config, menu=menu, sampler=options, samplers=samplers))
        keep_freed_pages()
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            note("Anyone who can reach this address can use the model: set --api-key or ACFG_API_KEY.")
        # uvicorn's own log_config would close the handlers of every other library in the process.
        quiet: dict[str, Any] = {"log_config": None, "log_level": "warning", "lifespan": "off", "ws": "none"}
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=drain_seconds, **quiet))
        _set_up_logs(log_requests)
        # After shutting down, uvicorn sends SIGTERM again to the previous handler. With this one, the status is 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        url_host = f"[{address}]" if ":" in address else address
        note(f"Serving {config.name or model.name} at http://{url_host}:{port}/v1")  # scripts expect this line first
        note(f"{building.describe(model)}\n{advice}".strip())
        with engine:
            server.run([listener])
    if engine.thread.is_alive() or calls_in_progress:  # a normal exit could hang or crash during a step
        note("Exiting although a denoising step is still running.")
        os._exit(0)


def _set_up_logs(log_requests: bool) -> None:
    from acfg.server.app import request_log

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
        listener = socket.socket(family, kind, protocol)  # only with its protocol does asyncio set TCP_NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
        return listener
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
