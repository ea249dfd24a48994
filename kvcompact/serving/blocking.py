"""Calls a `GenerationClient` from synchronous code."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing

from kvcompact.serving.protocol import ChoiceDelta, GenerationClient, GenerationRequest


def run_with_engine_loop[T](client: GenerationClient, job: Callable[[], T]) -> T:
    """Run `job` on a new thread and the engine loop of `client` on this thread, until `job` returns.

    The engine stays on the thread that loaded it, because a second OpenMP thread pool would slow every small operation.
    """
    result: Future[T] = Future()
    job_finished = threading.Event()

    def run_job() -> None:
        try:
            result.set_result(job())
        except BaseException as error:
            result.set_exception(error)
        finally:
            job_finished.set()

    threading.Thread(target=run_job, name="kvcompact-job", daemon=True).start()
    client.run_loop(job_finished)
    return result.result()


def generate_blocking(client: GenerationClient, requests: Sequence[GenerationRequest]) -> list[ChoiceDelta]:
    """Run `requests` concurrently, and return the complete output of each. Each request must have one choice."""

    async def collect_output(request: GenerationRequest) -> ChoiceDelta:
        output = ChoiceDelta(0)
        with closing(await client.start_generation(request)) as stream:
            async for delta in stream:
                output.extend(delta)
        return output

    async def collect_outputs() -> list[ChoiceDelta]:
        return await asyncio.gather(*map(collect_output, requests))

    return asyncio.run(collect_outputs())
