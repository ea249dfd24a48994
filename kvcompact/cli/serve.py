"""`kvcompact serve`."""

import ipaddress
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_stages
from kvcompact.cli.vllm_flags import list_ignored_flags
from kvcompact.errors import ConfigError
from kvcompact.heap import limit_malloc_arenas, release_startup_memory
from kvcompact.memory.deletion_feed import follow_deletions
from kvcompact.memory.log_location import get_default_log_path, resolve_location
from kvcompact.memory.middleware import MemoryMiddleware, create_summariser
from kvcompact.memory.store import ConversationStore
from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.server.hostnames import HostPolicy
from kvcompact.server.launcher import bind_socket, raise_open_file_limit, run_server
from kvcompact.server.request_log import logger as request_logger
from kvcompact.serving.protocol import GenerationClient
from kvcompact.settings import DEFAULT_MODEL, format_bytes, get_serving_budget
from kvcompact.storage import get_data_directory

if TYPE_CHECKING:
    from kvcompact.cli.factory import ServingComponents

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

print_status = partial(print, flush=True)


def run_command(options: Namespace) -> None:
    api_key = _resolve_api_key(options.api_key)
    _configure_logging(options)
    limit_malloc_arenas()
    raise_open_file_limit(options.max_requests)
    for notice in list_ignored_flags(options):
        print_status(notice)
    with bind_socket(options.host, options.port) as listener, _open_log(options) as log:
        with show_stages("Importing libraries", sys.stdout) as report_stage:
            import_libraries()
            from kvcompact.cli.factory import create_context_management, create_serving_components

            disk_cache_bytes = options.disk_cache_size if options.prefix_cache and not options.no_disk_cache else None
            components = create_serving_components(options, disk_cache_bytes, report_stage)
            client = components.client
            if options.memory != "none":
                report_stage("Loading prompt memory")
                client = _wrap_with_memory(options, components, log)
        _print_backend_summary(components)
        is_model_known = components.llm or options.model != DEFAULT_MODEL
        model_names = options.served_model_name or [options.model if is_model_known else "default"]
        accepts_any_model = not (components.llm or options.served_model_name)
        address, port = listener.getsockname()[:2]
        host_policy = HostPolicy.from_listener(options.host, address, options.allowed_hosts)
        limits = ServerLimits(
            api_key, options.max_requests, options.client_timeout, host_policy, options.allowed_origins
        )
        context_management_factory = partial(create_context_management, options, components, log)
        chat_tokenizer = components.llm.template if components.llm else None
        app = create_app(
            client, model_names, limits, context_management_factory, accepts_any_model, chat_tokenizer, log
        )
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            print_status("Anyone who can reach this address can use the model: pass --api-key")
        if not api_key and "*" in options.allowed_origins:
            print_status("Any web page can use the model: pass --api-key, or list the origins in --allowed-origins")
        release_startup_memory()
        listener.listen(options.max_requests)
        url_host = f"[{address}]" if ":" in address else address
        print_status(f"Serving {model_names[0]} at http://{url_host}:{port}/v1")
        run_server(app, client, listener)
    if components.llm:
        from kvcompact.engine.native import NativeEngine

        if isinstance(engine := components.llm.engine, NativeEngine):
            engine.check_invariants()
            print_status(f"Stopped; page audit clean, {engine.get_stats().num_used_pages} in use")
        else:
            print_status("Stopped")


def _configure_logging(options: Namespace) -> None:
    """Libraries log only warnings at any --log-level, because their other records may contain URLs or content."""
    level = logging.getLevelNamesMapping()[options.log_level.upper()]
    logging.basicConfig(format=LOG_FORMAT, level=max(level, logging.WARNING))
    logging.getLogger("kvcompact").setLevel(level)
    request_logger.disabled = options.disable_uvicorn_access_log


@contextmanager
def _open_log(options: Namespace) -> Iterator[ConversationStore | None]:
    """Open the log before the model loads. Yield None for the default file, which is created at its first use."""
    location = resolve_location(options.store)
    if location == get_default_log_path() and options.store is None and options.memory == "none":
        yield None
        return
    log = ConversationStore(location)
    print_status(f"Conversation log: {log.database.name}")
    with follow_deletions(log.database):
        yield log


def _resolve_api_key(flag_value: str | None) -> str | None:
    api_key = os.environ.get("KVCOMPACT_API_KEY") if flag_value is None else flag_value
    if api_key is None or (api_key and api_key == api_key.strip() and api_key.isascii() and api_key.isprintable()):
        return api_key
    # The message omits the value, which is a secret.
    source = "KVCOMPACT_API_KEY" if flag_value is None else "--api-key"
    raise ConfigError(f"the API key must be printable ASCII, not empty and with no space at either end: check {source}")


def _wrap_with_memory(
    options: Namespace, components: "ServingComponents", log: ConversationStore | None
) -> GenerationClient:
    from kvcompact.cli.factory import create_memory, create_prompt_renderer

    max_model_len = components.client.get_settings().get("max_model_len")
    if not (options.budget or max_model_len):
        raise ConfigError(f"--memory {options.memory} with --backend URL needs --budget: the context limit is unknown")
    if options.budget and max_model_len and options.budget >= max_model_len:
        raise ConfigError(
            f"--budget {options.budget:,} leaves no room for a reply within the context limit of "
            f"{max_model_len:,} tokens"
        )
    budget = options.budget or get_serving_budget(max_model_len or 0)
    renderer = create_prompt_renderer(options, components)
    memory = create_memory(options, options.memory, budget, renderer, create_summariser(components.client), log or True)
    print_status(f"Memory: {options.memory} within {budget:,} tokens")
    if not components.llm:
        tokenizer_name = options.tokenizer or options.model
        print_status(f"Tokens are counted with the tokenizer of {tokenizer_name}; --tokenizer selects another")
    return MemoryMiddleware(components.client, memory, renderer.count_tokens)


def _print_backend_summary(components: "ServingComponents") -> None:
    if not components.llm:
        print_status("Backend: another server, so only the prompt can be compacted")
        return
    settings = components.client.get_settings()
    model = components.llm.model
    engine = components.llm.engine
    device_or_backend = model.device if model.backend == "native" else model.backend
    print_status(f"Model: {model.name}, {str(model.dtype).removeprefix('torch.')} on {device_or_backend}")
    if offload := engine.config.offload:
        print_status(
            f"KV method: offload, newest {offload.raw_window_size:,} tokens raw; "
            f"requests of up to {offload.max_resident_length:,} tokens stay on the device whole"
        )
    elif settings["kv"] == "offload":
        print_status("KV method: offload, with nothing to move: the model has no global attention layer")
    elif engine.compactor:
        print_status(f"KV method: {components.format_kv_method()}, newest {settings['window']:,} tokens raw")
    else:
        print_status(
            "KV method: none (uncompacted); for longer conversations, compact with --kv still or --memory append"
        )
    stats = engine.get_stats()
    pool_size = format_bytes(stats.num_pages * engine.page_bytes)
    print_status(f"KV pool: {pool_size}; conversations of up to {settings['max_model_len']:,} tokens")
    if offload:
        location = f"an unlinked file in {get_data_directory()}" if engine.config.has_host_file else "RAM"
        encoding = " of int8" if offload.int8 else ""
        print_status(f"Host pool: {format_bytes(stats.host_capacity_bytes)}{encoding} in {location}")
    if disk_cache := engine.block_store.disk_cache:
        print_status(f"Disk cache: {disk_cache.directory}, at most {format_bytes(disk_cache.capacity_bytes)}")
    else:
        print_status("Disk cache: off")
