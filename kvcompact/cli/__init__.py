"""The command-line interface. Each command has a module of the same name, with a `run_command` function.

A command validates its input files before it imports torch, which takes seconds. Hence the imports inside functions.
"""
