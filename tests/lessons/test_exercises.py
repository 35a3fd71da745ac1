"""The solutions pass, the gaps do not, and a check names the mistakes that students make."""

import re
import subprocess

import pytest
from checkout import NUMBERS, ROOT, page_of, run


def verdicts(result):
    return dict(re.findall(r"^(\d[ab]), .*: (right|WRONG|not done yet)$", result.stdout, re.M))


def exercises_of(number, result):
    """Those on the lesson's page, but for one that was skipped for lack of a GPU."""
    names = re.findall(r"^- \*\*(\d[ab])", page_of(number), re.M)
    assert len(names) == 2
    return [name for name in names if not (name == "6b" and "skipped" in result.stdout)]


@pytest.mark.parametrize("number", NUMBERS)
def test_the_solutions_are_right(number):
    result = run("solution", number)
    assert result.returncode == 0, result.stdout + result.stderr
    assert verdicts(result) == dict.fromkeys(exercises_of(number, result), "right")


@pytest.mark.parametrize("number", NUMBERS)
def test_the_check_points_at_each_gap(number):
    result = run("exercise", number)
    assert result.returncode == 1
    assert verdicts(result) == dict.fromkeys(exercises_of(number, result), "not done yet"), result.stderr
    for path, line in re.findall(r"the gap in (\S+), at line (\d+)", result.stdout):
        assert "todo();" in (ROOT / path).read_text().splitlines()[int(line) - 1]


# For each exercise: a part of its solution, a mistake in its place, and what the check must then say.
MISTAKES = {
    "1_tape": [
        ("tape.grads[x.slot] +=", "tape.grads[x.slot] =", "Use +="),
        ("tape.grads[b.slot] -=", "tape.grads[b.slot] +=", "wrong sign"),
    ],
    "2_quadratic": [
        ("heads * 2 * T * 4", "heads * T * 4", "both m and l"),
        (", 1 / std::sqrt(D))", ")", "not scaled"),
    ],
    "3_online_softmax": [
        ("  state.u *= shrink;\n", "", "not rescaled"),
        ("if (score == -INFINITY) return;", "", "-inf minus -inf is NaN"),
    ],
    "4_tiling": [
        ("last_key <= first_query", "last_key < first_query", "mixed, but it is visible"),
        ("s.T / s.key_rows", "s.T / s.query_rows", "inner loop's tile size"),
    ],
    "5_backward": [
        ("scale * ds", "ds", "factor c"),
        ("(dp - delta)", "(dp - keep(i, j) * delta)", "must multiply only dP"),
    ],
    "6_banks": [("return std::ranges::max", "return 32 / std::ranges::max", "how many banks are used")],
    "7_own_model": [
        ("(1 - gate * gate)", "(1 - gate)", "of input 1 has gradient"),
        ("ft::Causal::bottom_right", "ft::Causal::none", "can see later ones"),
    ],
    "8_step": [
        (" + master_weight", "", "Four bytes are missing"),
        ("accumulate = 16", "accumulate = 1", "must stay 32"),
    ],
    "9_patterns": [
        ("{start, i + 1}", "{start, i}", "does not include its end"),
        ("std::max(0, std::min(keys.end", "(std::min(keys.end", "adds 0 pairs"),
    ],
}


def build_in_place_of_the_solution(name, source, folder):
    """Compiles and links the source with the solution's commands, and returns the program."""
    build, target = ROOT / "build", f"solution_{name}"
    assert run("solution", name[0]).returncode == 0
    if not (build / "build.ninja").exists():
        pytest.skip("it takes its commands from a Ninja build")
    commands = subprocess.check_output(["ninja", "-t", "commands", target], cwd=build, text=True).splitlines()
    (folder / "answer.cpp").write_text(source)
    script = " && ".join(command for command in commands if f"solutions/{name}.cpp" in command)
    script = script.replace(
        f"{ROOT}/examples/solutions/{name}.cpp", f"{folder}/answer.cpp -w -I{ROOT}/examples/solutions"
    )
    script = script.replace(f"CMakeFiles/{target}.dir/examples/solutions", str(folder))
    subprocess.run(script.replace(f"lessons/{target}", f"{folder}/answer"), shell=True, cwd=build, check=True)
    return folder / "answer"


@pytest.mark.parametrize("name", MISTAKES)
def test_the_check_names_a_mistake(name, tmp_path):
    source = (ROOT / "examples" / "solutions" / f"{name}.cpp").read_text()
    for right, wrong, _ in MISTAKES[name]:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    result = subprocess.run(
        [build_in_place_of_the_solution(name, source, tmp_path)], capture_output=True, text=True
    )
    assert result.returncode == 1
    for report, (_, _, advice) in zip(result.stdout.strip().split("\n\n"), MISTAKES[name], strict=True):
        assert ": WRONG\n" in report and advice in report
