"""Load the model and create the engine from a command's options. This module imports torch."""

from argparse import Namespace

from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers.utils import logging

from kvcompact.api import LLM
from kvcompact.config.args import EngineArgs
from kvcompact.engine import factory
from kvcompact.models.info import ModelInfo
from kvcompact.settings import DEFAULT_RATIO, Ratio
from kvcompact.tokenization.chat import ChatTokenizer


def configure_library_logging() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # That call also disables the hub's download bars, without which a large download appears to hang.
    enable_progress_bars()


def load_model(options: Namespace) -> tuple[ModelInfo, ChatTokenizer]:
    """Load the weights that the arms of a command share."""
    configure_library_logging()
    return factory.load_model(create_engine_args(options, "none", None))


def create_llm(loaded_model: tuple[ModelInfo, ChatTokenizer], options: Namespace, kv: str, ratio: Ratio | None) -> LLM:
    return LLM.from_args(create_engine_args(options, kv, ratio or DEFAULT_RATIO), loaded_model)


def create_engine_args(options: Namespace, kv: str, ratio: Ratio | None, disk_cache: int | None = None) -> EngineArgs:
    """Return the arguments of one arm. With no `ratio`, the engine uses the method's default."""
    return EngineArgs.from_arm_options(vars(options), kv, ratio=ratio, disk_cache=disk_cache)
