"""Run the Codex CLI, Claude Code and the OpenAI Agents SDK against `kvcompact serve` on loopback. Needs npm and uv.

The model has random weights and Granite's tokenizer and chat template. A sampling constraint makes it generate scripted
replies, so the routes, prompt rendering, prefix cache and tool call parser are the real ones. Each client must finish a
tool loop, pass through a compaction, and hit the prefix cache on every request after its first.
"""

import argparse
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import numpy as np
import psutil
from matplotlib.image import imsave
from numpy.typing import NDArray
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM

from kvcompact.cli.main import main as run_cli
from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams, TokenConstraint
from kvcompact.engine.base import BaseEngine
from kvcompact.messages import Json
from kvcompact.tokenization.prompt import Prompt

TOKENIZER_NAME = "ibm-granite/granite-4.0-350m"
SHORT_MODEL_LEN = 24_576
# With its default settings, Codex compacts only near the 272,000 tokens that it assumes.
LONG_MODEL_LEN = 327_680
NPM_PACKAGES = ("@openai/codex", "@anthropic-ai/claude-code")
SERVER_OPTIONS = ("--kv-memory", "512MiB", "--embedder", "none", "--log-level", "warning")
CLIENT_TIMEOUT_SECONDS = 300
FILE_COUNT = 12
READS_AFTER_COMPACTION = 2
# The prefix cache holds only full pages, so a request may recompute this many final tokens of the previous prompt.
MAX_RECOMPUTED_TOKENS = 64
# A request that rewrites the history still shares the system prompt: at least this fraction of the first prompt.
MIN_SHARED_FRACTION = 0.25
TASK = "Read the numbered text files in order."
FINAL_REPLY = "I have read every file."
SUMMARY = "The first files have been read."
SUMMARY_REQUEST_PATTERN = re.compile(r"create a (detailed|handoff) summary", re.IGNORECASE)

type ToolCall = tuple[str, Json]


@dataclass
class Turn:
    request: Request
    kind: str  # "first", "continuation", "summary" or "compacted"


@dataclass
class ScriptedAgent:
    """Selects each reply from the rendered prompt: it reads files until it has read enough after a compaction."""

    build_read_call: Callable[[str], ToolCall]
    # Calls to make first, each with the text that its result must add to the next prompt.
    initial_calls: list[tuple[ToolCall, str]] = field(default_factory=list)
    file_tokens: int = 2000
    max_initial_reads: int = FILE_COUNT  # For a client that compacts only between runs.
    turns: list[Turn] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    read_count: int = 0
    compacted_read_count: int | None = None  # The value of `read_count` at the first compaction.
    expected_text: str = TASK

    def select_reply(self, request: Request, prompt_text: str) -> str:
        if SUMMARY_REQUEST_PATTERN.search(prompt_text.rpartition("<|start_of_role|>user")[2]):
            self.turns.append(Turn(request, "summary"))
            return f"<summary>{SUMMARY}</summary>"
        previous = self.turns[-1] if self.turns else None
        if previous and (previous.kind == "summary" or request.num_prompt_tokens < previous.request.num_prompt_tokens):
            self.turns.append(Turn(request, "compacted"))
            self.compacted_read_count = self.compacted_read_count or self.read_count
            self.expected_text = SUMMARY if previous.kind == "summary" else TASK
        else:
            self.turns.append(Turn(request, "continuation" if previous else "first"))
        if self.expected_text not in prompt_text:
            self.problems.append(f"prompt {len(self.turns)} lacks {self.expected_text!r}: {prompt_text[-600:]!r}")
        return self._select_action()

    def _select_action(self) -> str:
        compacted_count = self.compacted_read_count
        max_reads = self.max_initial_reads if compacted_count is None else compacted_count + READS_AFTER_COMPACTION
        if self.initial_calls:
            (name, arguments), self.expected_text = self.initial_calls.pop(0)
        elif self.read_count < max_reads:
            name, arguments = self.build_read_call(f"{self.read_count}.txt")
            self.expected_text = format_file_marker(self.read_count)
            self.read_count += 1
        else:
            return FINAL_REPLY
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    def find_problems(self, output: str) -> list[str]:
        problems = list(self.problems)
        if FINAL_REPLY not in output:
            problems.append("the client did not print the final reply")
        if self.compacted_read_count is None:
            problems.append("the client did not compact its history")
        for number, (previous, turn) in enumerate(zip(self.turns, self.turns[1:], strict=False), 2):
            if turn.kind == "continuation":
                min_tokens = previous.request.num_prompt_tokens - MAX_RECOMPUTED_TOKENS
            else:
                min_tokens = int(MIN_SHARED_FRACTION * self.turns[0].request.num_prompt_tokens)
            if (cached_tokens := turn.request.num_cached_tokens) < min_tokens:
                problems.append(f"prompt {number} has {cached_tokens} cached tokens; expected at least {min_tokens}")
        return problems


@dataclass
class ScriptedConstraint:
    """Allows only the next token of a reply, and only if the request's own grammar allows it."""

    remaining_token_ids: list[int]  # The part of the reply after the consumed tokens.
    num_consumed_tokens: int
    vocab_size: int
    request_constraint: TokenConstraint | None
    grammar: str = ""

    def get_allowed_mask(self, token_ids: list[int]) -> NDArray[np.bool_]:
        self.remaining_token_ids = self.remaining_token_ids[len(token_ids) - self.num_consumed_tokens :]
        self.num_consumed_tokens = len(token_ids)
        mask = np.zeros(self.vocab_size, np.bool_)
        mask[self.remaining_token_ids[:1]] = True
        return mask & self.request_constraint.get_allowed_mask(token_ids) if self.request_constraint else mask

    def clone_for_request(self, num_prompt_tokens: int) -> "ScriptedConstraint":
        constraint = self.request_constraint.clone_for_request(num_prompt_tokens) if self.request_constraint else None
        return replace(self, num_consumed_tokens=num_prompt_tokens, request_constraint=constraint)


def format_file_marker(index: int) -> str:
    return f"End of file number {index}."


class ClientChecker:
    def __init__(self, directory: Path, install_directory: Path) -> None:
        self._directory = directory
        self._install_directory = install_directory
        self._url = ""
        self._tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_NAME)
        self._agent: ScriptedAgent | None = None

    def run_with_server(self, max_model_len: int, checks: list[Callable[[], bool]]) -> bool:
        """Serve a model on this thread, and run `checks` on another. Return whether all of them passed."""
        create_request = BaseEngine.create_request

        def create_scripted_request(
            engine: BaseEngine,
            prompt: Prompt,
            params: SamplingParams,
            num_prompt_logprobs: int = 0,
            constraint: TokenConstraint | None = None,
            *arguments: Any,
        ) -> Request:
            if not self._agent:  # The engine is warming up.
                return create_request(engine, prompt, params, num_prompt_logprobs, constraint, *arguments)
            script = ScriptedConstraint([], len(prompt.token_ids), len(self._tokenizer), constraint)
            request = create_request(engine, prompt, params, num_prompt_logprobs, script, *arguments)
            # The reply is selected only after validation, so that a rejected prompt does not advance the script.
            reply = self._agent.select_reply(request, self._tokenizer.decode(prompt.token_ids))
            reply_ids = self._tokenizer.encode(reply, add_special_tokens=False)
            script.remaining_token_ids = [*reply_ids, self._tokenizer.eos_token_id]
            return request

        def run_checks() -> list[bool]:
            httpx.get(f"{self._url}/health", timeout=CLIENT_TIMEOUT_SECONDS, trust_env=False).raise_for_status()
            try:
                return [check() for check in checks]
            finally:
                os.kill(os.getpid(), signal.SIGTERM)  # This stops the server.

        model_directory = self._save_model(max_model_len)
        with (
            ThreadPoolExecutor() as executor,
            socket.create_server(("127.0.0.1", 0)) as listener,
            patch("kvcompact.cli.serve.bind_socket", return_value=listener),
            patch.object(BaseEngine, "create_request", create_scripted_request),
        ):
            self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            results = executor.submit(run_checks)
            try:
                exit_status = run_cli(["serve", str(model_directory), *SERVER_OPTIONS])
            except BaseException:
                # Otherwise each client would wait for the failed server until its timeout.
                checks.clear()
                for child in psutil.Process().children(recursive=True):
                    child.kill()
                raise
        return all(results.result()) and exit_status == 0

    def _save_model(self, max_model_len: int) -> Path:
        config = MistralConfig(
            vocab_size=len(self._tokenizer),
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=1,
            num_key_value_heads=1,
            max_position_embeddings=max_model_len,
            sliding_window=None if max_model_len == SHORT_MODEL_LEN else 256,  # This makes a long prefill linear.
            eos_token_id=self._tokenizer.eos_token_id,
        )
        model_directory = self._directory / f"model-{max_model_len}"
        MistralForCausalLM(config).save_pretrained(model_directory)
        self._tokenizer.save_pretrained(model_directory)
        return model_directory

    def check_agents_sdk(self) -> bool:
        agent = ScriptedAgent(lambda path: ("read_file", {"path": path}), max_initial_reads=6)
        command = [
            self._install_directory / "agents/bin/python",
            Path(__file__).resolve().with_name("check_clients_agent.py"),
        ]
        variables = {"OPENAI_BASE_URL": f"{self._url}/v1", "OPENAI_API_KEY": "unused"}
        return self._check_client("Agents SDK", agent, command, variables | {"OPENAI_AGENTS_DISABLE_TRACING": "1"})

    def check_codex_defaults(self) -> bool:
        def build_read_call(path: str) -> ToolCall:
            return "exec", {"input": f'text((await tools.exec_command({{cmd: "cat {path}"}})).output)'}

        agent = ScriptedAgent(build_read_call, [(("clock__sleep", {"duration_ms": 1}), "Sleep completed")], 30_000)
        return self._check_client("Codex", agent, self._build_codex_command(), {})

    def check_codex_configured(self) -> bool:
        initial_calls = [(("view_image", {"path": "image.png"}), "[image omitted")]
        agent = ScriptedAgent(lambda path: ("exec_command", {"cmd": f"cat {path}"}), initial_calls)
        limits = f"model_context_window={SHORT_MODEL_LEN}", f"model_auto_compact_token_limit={SHORT_MODEL_LEN * 3 // 4}"
        return self._check_client("Codex, configured", agent, self._build_codex_command('model="local"', *limits), {})

    def check_claude_code(self) -> bool:
        initial_calls: list[tuple[ToolCall, str]] = [
            (("Read", {"file_path": "image.png"}), "[image omitted"),
            (("ToolSearch", {"query": "select:CronList", "max_results": 1}), '"name": "CronList"'),
            (("CronList", {}), "No scheduled jobs"),
        ]
        agent = ScriptedAgent(lambda path: ("Read", {"file_path": path}), initial_calls)
        # This is the executable that the package's install script would link.
        (executable,) = self._install_directory.glob("node_modules/@anthropic-ai/claude-code-*/claude")
        variables = {
            "ANTHROPIC_BASE_URL": self._url,
            "ANTHROPIC_API_KEY": "unused",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }
        return self._check_client("Claude Code", agent, [executable, "--print"], variables)

    def _build_codex_command(self, *extra_settings: str) -> list[str | Path]:
        settings = (
            'model_provider="kvcompact"',
            f'model_providers.kvcompact={{name="kvcompact", base_url="{self._url}/v1"}}',
            "check_for_update_on_startup=false",
            "analytics.enabled=false",
            "feedback.enabled=false",
            'otel.metrics_exporter="none"',
            "features.plugins=false",  # Otherwise Codex updates its plugin catalogue at start-up.
            *extra_settings,
        )
        options = [f"--config={setting}" for setting in settings]
        return [self._install_directory / "node_modules/.bin/codex", *options, "exec", "--skip-git-repo-check"]

    def _check_client(self, name: str, agent: ScriptedAgent, command: Sequence[str | Path], variables: Json) -> bool:
        self._agent = agent
        home = Path(tempfile.mkdtemp(dir=self._directory))
        workspace = create_workspace(home / "workspace", agent.file_tokens)
        # With the server as the proxy, a request for any other host fails without leaving this machine.
        proxy_variables = {"HTTP_PROXY": self._url, "HTTPS_PROXY": self._url, "NO_PROXY": "127.0.0.1"}
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8"} | proxy_variables | variables
        start_time = time.monotonic()
        result = subprocess.run(
            [*command, TASK],
            cwd=workspace,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=CLIENT_TIMEOUT_SECONDS,
        )
        problems = agent.find_problems(result.stdout if result.returncode == 0 else "")
        print(f"{name}: {'FAILED' if problems else 'passed'} in {time.monotonic() - start_time:.0f} s")
        for turn in agent.turns:
            request = turn.request
            print(f"  {turn.kind:<12} {request.num_cached_tokens:>6,} of {request.num_prompt_tokens:>6,} tokens cached")
        if problems:
            print(*problems, result.stdout[-1500:], result.stderr[-1500:], sep="\n")
        self._agent = None
        return not problems


def create_workspace(directory: Path, file_tokens: int) -> Path:
    directory.mkdir()
    imsave(directory / "image.png", np.eye(32))
    for index in range(FILE_COUNT + READS_AFTER_COMPACTION):
        digits = random.Random(index).choices("0123456789", k=file_tokens // 2)
        text = textwrap.fill(" ".join(digits), 500)  # Each digit and each space is one token.
        (directory / f"{index}.txt").write_text(f"{text}\n{format_file_marker(index)}\n", encoding="utf-8")
    return directory


def install_clients(directory: Path) -> None:
    """Install the latest release of each client into `directory`, and print the versions."""
    directory.mkdir(parents=True, exist_ok=True)
    environment = directory / "agents"
    npm_options = ("--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
    commands: list[list[str | Path]] = [
        ["uv", "venv", "--quiet", "--allow-existing", "--python", sys.executable, environment],
        ["uv", "pip", "install", "--quiet", "--python", environment, "openai-agents"],
        ["uv", "pip", "show", "--python", environment, "openai-agents"],
        ["npm", "install", *npm_options, *NPM_PACKAGES],
        ["npm", "list", *npm_options],
    ]
    for command in commands:
        subprocess.run(command, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-directory", type=Path, help="keep the clients here (default: a temporary directory)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        install_directory = (options.install_directory or directory / "clients").resolve()
        install_clients(install_directory)
        os.environ.update(KVCOMPACT_HOME=str(directory / "home"), KVCOMPACT_STORE="")
        checker = ClientChecker(directory, install_directory)
        short_checks = [checker.check_agents_sdk, checker.check_codex_configured, checker.check_claude_code]
        results = [
            checker.run_with_server(SHORT_MODEL_LEN, short_checks),
            checker.run_with_server(LONG_MODEL_LEN, [checker.check_codex_defaults]),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
