"""What ./run and CMake decide to build. nvidia-smi's answers are made up, and nothing is compiled."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs a CUDA toolkit")


class Checkout:
    """A copy of the project, on a machine whose programs can be replaced."""

    def __init__(self, folder):
        self.root, self.programs = folder / "flashtape", folder / "bin"
        shutil.copytree(ROOT, self.root, ignore=shutil.ignore_patterns(".*", "build*", "runs"))
        self.programs.mkdir()
        self.set_gpus()
        stand_in = 'printf "#!/bin/sh\\n" >"$2/flashtape"; chmod +x "$2/flashtape"'
        self.fake(
            "cmake", f'if [ "$1" = --build ]; then {stand_in}; else exec {shutil.which("cmake")} "$@"; fi'
        )

    def fake(self, name, script):
        (self.programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.programs / name).chmod(0o755)

    def set_gpus(self, *capabilities):
        no_driver = "echo 'NVIDIA-SMI has failed'; exit 9"
        self.fake("nvidia-smi", "; ".join(f"echo {gpu}" for gpu in capabilities) or no_driver)

    def attempt(self, *command, **variables):
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("CUDA", "CMAKE_ARGS"))
        }
        environment = inherited | {"PATH": f"{self.programs}:{os.environ['PATH']}"} | variables
        return subprocess.run(
            command,
            cwd=self.root,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **variables):
        result = self.attempt(*command or ["./run"], **variables)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def gpu_code(self):
        """The kinds of GPU code that would be compiled: sm_ is machine code, and compute_ is PTX."""
        commands = json.loads((self.root / "build" / "compile_commands.json").read_text())
        lists = re.findall(r",code=(\S+)", " ".join(entry["command"] for entry in commands))
        return set(re.findall(r"\w+", " ".join(lists)))


CMAKE = ["cmake", "-S", ".", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_run_builds_for_the_cpu_until_a_gpu_appears(checkout):
    said = checkout.run()
    assert "CPU only: no NVIDIA GPU was found" in said and "-DFLASHTAPE_CUDA=ON" in said
    assert checkout.gpu_code() == set()
    assert checkout.run() == ""

    checkout.set_gpus("8.9", "8.9")
    assert "building with CUDA" in checkout.run()
    assert checkout.gpu_code() == {"sm_89"}

    checkout.set_gpus("9.0")
    checkout.run()
    assert checkout.gpu_code() == {"sm_89", "sm_90", "sm_90a"}

    checkout.set_gpus()
    assert checkout.run() == ""


def test_run_notices_when_arrow_appears_and_when_it_goes(checkout):
    def builds_module():
        return "arrow_rows.cpp" in (checkout.root / "build" / "compile_commands.json").read_text()

    folder = checkout.programs / "pyarrow"
    assert "Apache Arrow was not found" in checkout.run(FLASHTAPE_ARROW=str(folder)) and not builds_module()
    for name in ("libparquet.so.1", "libarrow.so.1", "include/parquet/arrow/reader.h"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    checkout.run(FLASHTAPE_ARROW=str(folder))
    assert builds_module() and checkout.run(FLASHTAPE_ARROW=str(folder)) == ""
    shutil.rmtree(folder)
    checkout.run(FLASHTAPE_ARROW=str(folder))
    assert not builds_module()


def test_blackwell_gets_machine_code_and_an_unknown_gpu_gets_ptx(checkout):
    checkout.set_gpus("12.0")
    checkout.run()
    assert checkout.gpu_code() == {"sm_120"}
    checkout.set_gpus("25.0")
    assert "no machine code for compute capability 25.0" in checkout.run()
    assert checkout.gpu_code() == {"sm_120", "compute_90"}


def test_a_gpu_that_is_too_old_gets_a_cpu_build_and_the_reason(checkout):
    checkout.set_gpus("7.5")
    assert "compute capability 7.5, and the kernels need 8.0" in checkout.run()
    assert checkout.gpu_code() == set()


def test_a_choice_in_cmake_args_outlasts_that_command(checkout):
    checkout.run(CMAKE_ARGS="-DFLASHTAPE_CUDA=OFF")
    checkout.set_gpus("9.0")
    checkout.run()
    assert checkout.gpu_code() == set()


def test_cmake_alone_builds_for_every_gpu_as_released(checkout):
    checkout.run(*CMAKE)
    assert checkout.gpu_code() == {"sm_80", "sm_90", "compute_90", "sm_90a"}


def test_a_toolkit_that_refuses_the_host_compiler_gets_a_cpu_build_and_the_reason(checkout):
    checkout.fake("g++-99", 'exec g++ "$@" -U__GNUC__ -D__GNUC__=99')
    too_new = str(checkout.programs / "g++-99")
    said = checkout.run(*CMAKE, CUDAHOSTCXX=too_new)
    assert "CPU only" in said and "unsupported GNU version" in said
    assert checkout.gpu_code() == set()
    assert checkout.attempt(*CMAKE, "-DFLASHTAPE_CUDA=ON", CUDAHOSTCXX=too_new).returncode != 0
