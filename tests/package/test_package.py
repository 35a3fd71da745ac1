"""The packages work far from the folder in which they were built."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "tests/release/files/harbour.txt"
HAS_GPU = shutil.which("nvidia-smi") is not None
RUNTIMES = {"linux-vdso", "ld-linux-x86-64", "libc", "libm", "libmvec", "libgcc_s", "libstdc++", "libgomp"}
SMALL = ["--layers", "1", "--width", "32", "--heads", "2", "--context", "16", "--batch", "4"]


def attempt(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def run(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def libraries_of(file, **variables):
    """Each name with its path. It also checks that every symbol is defined."""
    result = attempt("ldd", "-r", file, **variables)
    assert not re.search("not found|undefined symbol", result.stdout + result.stderr)
    return dict(re.findall(r"([^/\s]+?)\.so\S* (?:=> )?(.*?) ?\(0x", result.stdout))


def losses(program, out, *flags, launcher=(), **variables):
    run(*launcher, program, "train", "--data", TEXT, "--out", out, "--log-every", "1", *flags, **variables)
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row["train_loss"] for row in rows if "train_loss" in row]


@pytest.fixture
def program(prefix):
    return prefix / "bin/flashtape"


def test_it_trains_samples_and_exports(program, tmp_path):
    assert run(program, "--version") == "flashtape 0.2.0\n"
    assert losses(program, tmp_path / "run", "--steps", "60")[-1] < 2.6  # Letter frequencies alone give 2.89.
    assert run(program, "sample", "--model", tmp_path / "run", "--prompt", "The ").startswith("The ")
    run(program, "export", "--model", tmp_path / "run", "--out", tmp_path / "exported")
    assert (tmp_path / "exported/config.json").is_file()


def test_no_file_names_the_folder_that_it_was_built_in(prefix, program):
    for name, path in libraries_of(program).items():
        assert ("flashtape" in name) == path.startswith(str(prefix))
    folders = [os.fsencode(folder) for folder in (ROOT, os.environ.get("FLASHTAPE_ARROW", ROOT))]
    files = [file for file in prefix.rglob("*") if file.is_file()]
    assert [file for file in files if any(folder in file.read_bytes() for folder in folders)] == []


def test_a_processor_with_avx512_gets_its_own_engine(program):
    has_avx512 = "avx512vl" in Path("/proc/cpuinfo").read_text()
    assert ("x86-64-v4" in libraries_of(program)["libflashtape_engine"]) == has_avx512


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_processor_without_avx512_trains_alike(program, tmp_path, dtype):
    flags = [*SMALL, "--steps", "3", "--dtype", dtype, "--device", "cpu"]
    emulated = losses(
        program, tmp_path / "a", *flags, launcher=["valgrind", "--tool=none"], OMP_NUM_THREADS="1"
    )
    assert len(emulated) == 3 and emulated == pytest.approx(losses(program, tmp_path / "b", *flags), rel=1e-3)


def test_without_a_gpu_it_says_so(program):
    result = attempt(program, "bench", "step", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and re.search(
        "CUDA is not available: .*(no NVIDIA driver|no GPU)", result.stderr
    )


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_without_cublas_it_trains_on_the_cpu_and_says_why(program, tmp_path):
    hide = 'ldconfig -p | grep -o "/.*libcublasLt.*" | xargs -n 1 mount --bind /dev/null; exec "$@"'
    hidden = ["unshare", "--mount", "--map-root-user", "sh", "-c", hide, "sh"]
    result = attempt(*hidden, program, "train", "--data", TEXT, "--out", tmp_path / "run", "--steps", "2")
    assert result.returncode == 0 and "The GPU is not used: matrix products need the cuBLAS" in result.stderr


@pytest.mark.skipif(not shutil.which("mpirun"), reason="MPI is not installed")
def test_two_ranks_train_as_one_does(program, tmp_path):
    flags = [*SMALL, "--steps", "3", "--device", "cpu"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    two = losses(program, tmp_path / "two", *flags, launcher=mpirun)
    assert len(two) == 3 and two == pytest.approx(losses(program, tmp_path / "one", *flags), rel=1e-4)


def test_it_reads_compressed_rows_with_no_library_for_them(program, tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "Some words.\n" * 50)
    run("xz", tmp_path / "a.csv")
    assert not {"libarchive", "libcsv", "libutf8proc", "libmpi"} & libraries_of(program).keys()
    run(program, "tokenize", "--tokenizer", "byte", "--data", tmp_path / "a.csv.xz")


@pytest.mark.skipif("FLASHTAPE_ARROW" not in os.environ, reason="FLASHTAPE_ARROW names no folder")
def test_it_reads_parquet_once_arrow_is_where_its_message_says(program, tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"text": ["Some words."] * 50})
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    command = [program, "tokenize", "--tokenizer", "byte", "--data", tmp_path / "a.parquet"]
    arrow = Path(os.environ["FLASHTAPE_ARROW"]).absolute()
    (version,) = [re.search(r"\d+\.\d+", folder.name)[0] for folder in arrow.glob("pyarrow-*.dist-info")]
    advice = f"pip install --target ~/.local/share/flashtape pyarrow~={version}.0"
    assert advice in attempt(*command, HOME=str(tmp_path), FLASHTAPE_ARROW="").stderr
    run(*command, HOME=str(tmp_path), FLASHTAPE_ARROW=str(arrow))
    (tmp_path / ".local/share").mkdir(parents=True)
    (tmp_path / ".local/share/flashtape").symlink_to(arrow)
    run(*command, HOME=str(tmp_path), FLASHTAPE_ARROW="")


def test_the_examples_build_with_no_toolkit_and_the_engine_links_alone(build):
    folder = build("examples", "train_gpt", "1_tape", options=["-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"])
    assert "step" in run(folder / "train_gpt", TEXT, "2")
    run(folder / "1_tape")
    assert libraries_of(folder / "1_tape").keys() <= RUNTIMES | {"libflashtape_engine", "libflashtape_cuda"}


def test_the_deb_has_the_same_files_and_declares_what_they_load(packages, prefix, tmp_path):
    (deb,) = packages.glob("*.deb")
    run("dpkg-deb", "--extract", deb, tmp_path)
    run("diff", "--recursive", tmp_path / "usr", prefix)
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert all(
        name in depends for name in ("libc6", "libstdc++6", "libgomp1", "libcurl4", "libpcre2", "libzstd")
    )
    assert "mpi" not in depends and "flashtape" not in depends


OWN_KERNEL = """
#include <flashtape/engine.h>
#include <iostream>
int main() {
  const ft::Var x = ft::Var::parameter(ft::Tensor::full({1000}, 3, ft::DType::f32, ft::Device::cuda));
  ft::Tape tape;
  const ft::Var y = sum(ft::map([](auto x) { return x * x + 1; }, x));
  tape.backward(y);
  std::cout << y.item() << ' ' << x.grad().to_vector()[999];
}
"""


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_a_formula_runs_although_its_program_has_a_cuda_runtime_of_its_own(prefix, tmp_path):
    (tmp_path / "own.cu").write_text(OWN_KERNEL)
    (tmp_path / "prefix").symlink_to(prefix)  # nvcc takes no spaces in paths
    folders = [f"-I{tmp_path}/prefix/include", f"-L{tmp_path}/prefix/lib"]
    flags = ["-std=c++20", *folders, "-lflashtape_engine", "-lflashtape_cuda"]
    run("nvcc", tmp_path / "own.cu", *flags, "-o", tmp_path / "own")
    assert (
        run(tmp_path / "own", LD_LIBRARY_PATH=f"{prefix}/lib:{os.environ.get('LD_LIBRARY_PATH')}")
        == "10000 6"
    )
