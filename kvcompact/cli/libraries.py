"""Import torch and transformers, which a command does only after it has checked its inputs."""

from importlib import import_module

from kvcompact.heap import pause_garbage_collection


def import_libraries() -> None:
    with pause_garbage_collection(freeze=True):
        import_module("kvcompact.cli.model_loading")
