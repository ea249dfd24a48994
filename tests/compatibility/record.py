"""Record the fixtures of this package from earlier releases.

Usage, from the repository root: python -m tests.compatibility.record {stored,greedy,interface} VERSION
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compatibility.documentation import find_command_lines, find_python_names
from tests.compatibility.inputs import generate_text, save_tiny_model, write_questions

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
RELEASE_COMMITS = {"0.1.0": "727c4cc", "0.2.0": "2c9a30c", "0.3.0": "5e199eb"}
GREEDY_PROGRAM = """
import json
from tests.compatibility.greedy_cases import CASE_NAMES, load_llm, run_case
llm = load_llm()
print(json.dumps({name: run_case(llm, name) for name in CASE_NAMES}))
"""


def run_python(working_directory, *arguments):
    """Run Python with the release in `working_directory` ahead of the repository on the import path."""
    environment = os.environ | {"KVCOMPACT_HOME": "home", "PYTHONPATH": str(PACKAGE_DIRECTORY.parents[1])}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=working_directory, env=environment, text=True)


def run_command(working_directory, command_line):
    run_python(working_directory, "-m", "kvcompact", *command_line.split())


def write_locomo_file(path):
    turns = [
        {"speaker": ("A", "B")[index % 2], "dia_id": f"D1:{index + 1}", "text": generate_text(2, index)}
        for index in range(30)
    ]
    turns[4]["text"] = "I bought a green kayak yesterday."
    conversation = {"speaker_a": "A", "speaker_b": "B", "session_1_date_time": "1:56 pm on 8 May, 2023"}
    question = {"question": "When did A buy a kayak?", "answer": "7 May 2023", "evidence": ["D1:5"], "category": 2}
    path.write_text(json.dumps([{"conversation": conversation | {"session_1": turns}, "qa": [question]}]))


def record_stored_files(version, working_directory, output_directory):
    """Train a compactor for the tiny model, and keep it with the results.json of every reporting command."""
    save_tiny_model(working_directory / "model")
    write_questions(working_directory / "questions.jsonl")
    write_locomo_file(working_directory / "locomo.json")
    (working_directory / "data.txt").write_text(generate_text(400, "training"))
    compactor_path = "train/compactor.safetensors"
    run_command(working_directory, "train model --data data.txt --steps 4 --out train")
    shutil.copy(working_directory / compactor_path, output_directory)
    commands = {
        "eval": f"questions.jsonl --kv still --ratio 8 --compactor {compactor_path}",
        "sweep": f"--lengths 800 --depths 0,100 --samples 1 --kv none,still --compactor {compactor_path}",
        "locomo": "locomo.json --embedder none --budget 900 --memory append,truncate",
    }
    if version != "0.1.0":
        commands["profile"] = f"--tokens 1500 --window 256 --memory none --compactor {compactor_path}"
    for command, options in commands.items():
        run_command(working_directory, f"{command} {options} --model model --out {command}")
        shutil.copy(working_directory / command / "results.json", output_directory / f"{command}.json")


def record_greedy_outputs(_version, working_directory, output_directory):
    outputs = json.loads(run_python(working_directory, "-c", GREEDY_PROGRAM))
    lines = [f"{json.dumps(name)}: {json.dumps(output)}" for name, output in outputs.items()]
    (output_directory / "greedy.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface(_version, working_directory, output_directory):
    interface = {
        "command_lines": find_command_lines(working_directory),
        "python_names": find_python_names(working_directory),
    }
    (output_directory / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def main():
    recorders = {"stored": record_stored_files, "greedy": record_greedy_outputs, "interface": record_interface}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=recorders)
    parser.add_argument("version", choices=RELEASE_COMMITS)
    arguments = parser.parse_args()
    output_directory = PACKAGE_DIRECTORY / "releases" / arguments.version
    output_directory.mkdir(parents=True, exist_ok=True)
    # The release's `tests` directory is excluded, because it would shadow this package.
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMITS[arguments.version], ":!tests"])
    with tempfile.TemporaryDirectory() as working_directory:
        subprocess.run(["tar", "x", "-C", working_directory], input=archive, check=True)
        # A release reads its version from package metadata, which would otherwise be that of the installed package.
        metadata_path = Path(working_directory, "kvcompact.egg-info", "PKG-INFO")
        metadata_path.parent.mkdir()
        metadata_path.write_text(f"Name: kvcompact\nVersion: {arguments.version}\n")
        recorders[arguments.kind](arguments.version, Path(working_directory), output_directory)


if __name__ == "__main__":
    main()
