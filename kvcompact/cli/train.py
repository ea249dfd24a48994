"""`kvcompact train`."""

from argparse import Namespace
from datetime import timedelta
from typing import TYPE_CHECKING

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_progress
from kvcompact.storage import check_writable
from kvcompact.training.corpus import Corpus

if TYPE_CHECKING:
    from kvcompact.training.trainer import TrainingResult

CHECKPOINT_FILE_NAME = "compactor.safetensors"


def run_command(options: Namespace) -> None:
    corpus = Corpus.from_files(options.data) if options.data else None
    if options.out:
        check_writable(options.out)
    import_libraries()
    from accelerate import PartialState

    from kvcompact.cli.model_loading import configure_library_logging
    from kvcompact.compactors.checkpoint import save_checkpoint
    from kvcompact.evals.archive import replace_run
    from kvcompact.evals.environment import describe_setup
    from kvcompact.evals.results import serialize_options, write_results
    from kvcompact.models.loader import resolve_device
    from kvcompact.models.transformers_adapter import TransformersModel
    from kvcompact.tokenization.chat import ChatTokenizer
    from kvcompact.training.loop import TrainingConfig
    from kvcompact.training.trainer import train_compactor

    # Under `accelerate launch`, this assigns one GPU to each process. The timeout is long because the other processes
    # wait while the main process generates the corpus.
    PartialState(cpu=resolve_device(options.device).type == "cpu", timeout=timedelta(days=7))
    configure_library_logging()
    model = TransformersModel.load(options.model, options.device, options.dtype, options.quantize)
    tokenizer = ChatTokenizer.load(options.model)
    config = TrainingConfig(
        seed=options.seed,
        method=options.kv,
        initial_checkpoint=options.compactor,
        uniform=options.uniform,
        **options.limit,
    )
    with show_progress() as report_progress:
        result = train_compactor(model, tokenizer, corpus, config, report_progress)
    if not result:  # Only the main process receives a result.
        return
    _print_summary(result)
    if options.out:
        summary = {
            **result.checkpoint.training,
            "held_out_kl": result.checkpoint.held_out_kl,
            "previous_held_out_kl": result.baseline_kl,
            "installed": result.installed_path,
        }
        results = {"setup": describe_setup(model), "options": serialize_options(vars(options)), "summary": summary}
        checkpoint_path = options.out / CHECKPOINT_FILE_NAME
        with replace_run(options.out, CHECKPOINT_FILE_NAME):
            save_checkpoint(checkpoint_path, result.checkpoint)
            write_results(options.out, "train", results)
        print(f"Wrote {checkpoint_path}, for use with --compactor")


def _print_summary(result: "TrainingResult") -> None:
    from kvcompact.training.validation import HELD_OUT_RATIO

    metadata = result.checkpoint.training
    print(f"Held-out KL at {HELD_OUT_RATIO}x after {metadata['steps']} steps: {result.checkpoint.held_out_kl:.4f}")
    if uniform := metadata.get("uniform"):
        print(f"Held-out KL of the uniform mode after {uniform['steps']} steps: {uniform['held_out_kl']:.4f}")
    if calibration := metadata.get("auto"):
        prose_compacted, prose_full = calibration["prose_answers"]
        dense_compacted, dense_full = calibration["dense_answers"]
        print(
            f"--ratio auto is {'calibrated' if calibration['calibrated'] else 'not calibrated'}. "
            f"Exact answers against the full cache: {prose_compacted} to {prose_full} on prose, "
            f"{dense_compacted} to {dense_full} on dense text at {calibration['dense_ratio']:g}x."
        )
    if result.baseline_kl is not None:
        print(f"The previously installed compactor scores {result.baseline_kl:.4f} on the same spans.")
    if result.installed_path:
        print(f"Installed {result.installed_path}")
    else:
        print("The new compactor is no better than the installed one, so that one stays.")
