"""`padwise serve`."""

import ipaddress
import sys
import warnings
from contextlib import closing
from typing import Annotated, Any, Literal

from rich.console import Console
from typer import Option

import padwise
from padwise.cli import options
from padwise.errors import PadwiseError, PadwiseWarning, missing_extra

ServedTask = Literal["generate", "embed", "rerank"]


@options.taking("ignore", "device", "dtype", "allow_control", *options.MODEL)
def serve(
    model: options.WholeModel,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="What clients call it; MODEL by default.")
    ] = None,
    task: Annotated[ServedTask | None, Option(help="By default, what the model was made for.")] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PADWISE_API_KEY", help="Require this as a bearer token.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="The most requests, running or waiting.")] = 256,
    max_body_mb: Annotated[float, Option(min=0.001, max=1024, metavar="MB", help="The largest body.")] = 4,
    drain_seconds: Annotated[int, Option(min=1, metavar="N", help="How long requests get after SIGTERM.")] = 120,
    max_batch_size: options.MaxBatchSize = 32,
    cache_gb: options.CacheGb = None,
    max_batch_tokens: options.MaxBatchTokens = None,
    batch_wait_ms: Annotated[
        float, Option(min=0, max=1000, metavar="MS", help="How long an input to embed or rerank waits for others.")
    ] = 2,
    pooling: options.Pooling = None,
    **shared: Any,
) -> None:
    """Serve a model behind OpenAI's API.

    A language model chats and completes, an encoder embeds and a classifier reranks. /metrics shows their tokens'
    health. On SIGTERM it finishes the requests that it has.
    """
    try:
        from padwise.server import app
    except ModuleNotFoundError as error:
        raise missing_extra("serve", "padwise serve") from error
    from padwise.audit.report.text import print_findings
    from padwise.checkpoint.reading import read_checkpoint
    from padwise.server.middleware import Limits
    from padwise.server.service import Service, ServiceOptions

    if api_key is not None and (not api_key.strip() or api_key != api_key.strip()):
        raise PadwiseError("The API key is empty, or has spaces at an end. Give a key, or leave the option out.")
    with app.listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(f"Anyone who reaches {address} can use this server. Pass --api-key.", PadwiseWarning, 1)
        checkpoint = read_checkpoint(model, **options.keywords(shared, *options.MODEL))
        checkpoint.require_runnable()
        checkpoint = checkpoint.with_weights()
        print_findings(padwise.check(checkpoint, ignore=shared["ignore"] or ()), Console(stderr=True))

        limits = Limits(api_key, int(max_body_mb * 2**20), max_queue)
        engine = ServiceOptions(
            task=task,
            pooling=pooling,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            batch_wait=batch_wait_ms / 1000,
            cache_gb=cache_gb,
            **{name: shared[name] for name in ("device", "dtype", "allow_control")},
        )
        service = Service(checkpoint, name or model, engine, limits.max_body_bytes)
        listener.listen()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        print(f"Serving {service.model.name} at {url}, on {service.model.routes}", file=sys.stderr, flush=True)
        with closing(service.lanes):
            app.serve(app.build_app(service, limits), listener, drain_seconds)
