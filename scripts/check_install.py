"""Install the last commit from a wheel and from a git URL, and run a small sweep with each, outside the checkout.

Dependencies come from the current environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent


def run_pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def check_installation(source: str | Path, working_directory: Path) -> None:
    site_directory = working_directory / "site"
    run_pip("install", source, "--target", site_directory)
    installed_names = {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"}
    assert installed_names == {"kvcompact", "bin"}, f"{source} installs {installed_names}"
    environment = os.environ | {"PYTHONPATH": str(site_directory), "KVCOMPACT_HOME": str(working_directory / "home")}
    print_location_command = [sys.executable, "-c", "import kvcompact; print(kvcompact.__file__)"]
    assert subprocess.check_output(
        print_location_command, cwd=working_directory, env=environment, text=True
    ).startswith(str(site_directory))
    sweep_command = [
        str(site_directory / "bin" / "kvcompact"),
        "sweep",
        "--lengths",
        "300",
        "--depths",
        "50",
        "--samples",
        "1",
    ]
    subprocess.run(sweep_command, cwd=working_directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    results = json.loads((working_directory / "results/sweep/results.json").read_text())
    assert [arm["name"] for arm in results["arms"]] == ["full cache", "still 16x"]
    assert (working_directory / "results/sweep/report.html").exists()
    print(f"Runs when installed from {source}")


def main() -> None:
    url = f"git+{REPOSITORY_ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name).resolve()
        run_pip("wheel", url, "--wheel-dir", temporary_directory)
        check_installation(next(temporary_directory.glob("*.whl")), temporary_directory / "wheel")
        check_installation(url, temporary_directory / "git")


if __name__ == "__main__":
    main()
