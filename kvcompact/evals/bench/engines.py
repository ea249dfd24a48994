"""One stepping interface for the engines that `kvcompact bench` times."""

import os
from collections.abc import Mapping
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple, Protocol

from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.base import BaseEngine
from kvcompact.engine.external.vllm.adapter import create_vllm_engine
from kvcompact.errors import ConfigError, translate_load_errors
from kvcompact.evals.results import Results
from kvcompact.tokenization.prompt import Prompt


class StepOutput(NamedTuple):
    request_id: int
    token_ids: list[int]
    num_cached_tokens: int


class TimedEngine(Protocol):
    max_sequence_tokens: int

    def add_request(self, request_id: int, prompt: Prompt, num_output_tokens: int) -> None:
        """Queue a greedy request for exactly `num_output_tokens` tokens."""

    def step(self) -> list[StepOutput]: ...

    def pop_peak_usage(self) -> Results:
        """Return the peak KV sizes since the previous call."""


class NativeTimedEngine:
    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self._request_ids: dict[Request, int] = {}
        self.max_sequence_tokens = engine.get_max_sequence_length()

    def add_request(self, request_id: int, prompt: Prompt, num_output_tokens: int) -> None:
        request = self._engine.add_prompt(prompt, SamplingParams(num_output_tokens, ignore_eos=True))
        self._request_ids[request] = request_id

    def step(self) -> list[StepOutput]:
        outputs = [
            StepOutput(
                self._request_ids[event.request], [event.sampled_token.token_id], event.request.num_cached_tokens
            )
            for event in self._engine.step()
        ]
        for request in [request for request in self._request_ids if not request.is_pending]:
            if request.error:
                raise request.error
            del self._request_ids[request]
        return outputs

    def pop_peak_usage(self) -> Results:
        stats = self._engine.get_stats()
        self._engine.reset_peak_pages()
        return {"kv_bytes": stats.peak_used_pages * self._engine.page_bytes, "host_kv_bytes": stats.peak_host_bytes}


class VllmTimedEngine:
    """vLLM with compilation, CUDA graphs and prefix caching, and without detokenization, log-probabilities or stats."""

    def __init__(self, model: str, device_type: str, options: Mapping[str, Any]) -> None:
        if device_type == "cpu":
            # By default vLLM reserves a core for its front end. These give it the threads that the other arms have.
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # -1 selects the longest context that fits in the pool.
        defaults = {"max_model_len": -1, "enable_prefix_caching": True, "use_tqdm_on_load": False}
        with translate_load_errors(f"{model} into vLLM"):
            self._engine = create_vllm_engine(model, defaults | dict(options), use_connector=False)
        config = self._engine.vllm_config
        if (vllm_device := config.device_config.device_type) != device_type:
            self.close()
            raise ConfigError(f"the installed vLLM runs on {vllm_device}, and the other arms on {device_type}")
        self.max_sequence_tokens = int(config.model_config.max_model_len)
        self.version = version(packages_distributions()["vllm"][0])

    def add_request(self, request_id: int, prompt: Prompt, num_output_tokens: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=num_output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(str(request_id), {"prompt_token_ids": prompt.token_ids}, params)

    def step(self) -> list[StepOutput]:
        return [
            StepOutput(int(output.request_id), list(output.outputs[0].token_ids), output.num_cached_tokens or 0)
            for output in self._engine.step()
        ]

    def pop_peak_usage(self) -> Results:
        return {}

    def close(self) -> None:
        self._engine.engine_core.shutdown()
