import shutil
import site
import subprocess
import sys
import venv

import pytest
import torch
from kernelloop.problems.capture.writer import capture
from kernelloop.problems.source.catalog import resolve_problem

from kernelloop.errors import ProblemError

CPU = torch.device("cpu")
BY_HAND = """
    from shop.activations import squared_relu

    class ModelNew(Model):
        def forward(self, x, tokens, *, mask=None, scale=1.0):
            m = self.module
            y = torch.addcmul(x, squared_relu(m.norm(x + m.embed.weight[tokens])), m.gain, value=scale)
            return y if mask is None else y * mask[..., None]
"""
SCRIPT = """
    import dataclasses, pathlib, sys, torch
    from kernelloop import capture

    POWER = 1
    POWER *= 2

    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    def energy(pair, folder=None):
        return Pair(pair.left**POWER, pair.right + 1)

    folder = pathlib.Path(sys.argv[1])
    capture(energy, [Pair(torch.randn(50), torch.zeros(50))], folder)
"""


@pytest.fixture(scope="module")
def captured(samples, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(samples / "project")
        from shop.model import Net

        torch.manual_seed(0)
        mixer = Net().eval().mixer
        x, tokens = torch.randn(4, 9, 64), torch.randint(50, (4, 9))
        mask = torch.arange(9) < torch.tensor([[9], [2], [5], [7]])
        calls = [((x, tokens), {"mask": mask, "scale": 0.5}), (x[:1], tokens[:1])]
        folder = capture(mixer, calls, tmp_path_factory.mktemp("captured"))
    for name in [name for name in sys.modules if name.split(".")[0] == "shop"]:
        del sys.modules[name]
    return folder, mixer


@pytest.mark.slow
def test_the_folder_holds_what_the_module_imports(captured):
    problem = resolve_problem(str(captured[0]))
    sources = sorted(name.removeprefix("source/shop/") for name in problem.files if name.startswith("source/"))
    assert sources == ["__init__.py", "activations.py", "layers/__init__.py", "layers/mixer.py"]
    assert "mask=bool[4, 9], scale=0.5" in problem.source
    assert "def forward(self, x, tokens" in problem.source


@pytest.mark.slow
def test_weights_and_mode_are_the_real_ones(captured, load):
    task = load(captured[0])
    reference = task.build_reference(task.cases[0], CPU)
    first, second = (task.make_inputs(task.cases[0], CPU) for _ in range(2))
    assert reference(*first.args, **first.kwargs).equal(captured[1](*first.args, **first.kwargs))
    assert not any(map(torch.equal, first.args, second.args))


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["", "torch.manual_seed(123)"])
def test_inputs_are_new_and_whole_though_an_edit_sets_a_seed(captured, load, tmp_path, edit):
    path = shutil.copytree(captured[0], tmp_path / "edited") / "problem.py"
    path.write_text(path.read_text().replace("def get_inputs(call=0):\n", f"def get_inputs(call=0):\n    {edit}\n"))
    task = load(path.parent)
    drawn = [each for _ in range(2) for each in task.make_many_inputs(task.cases[0], CPU, 2)]
    assert len({each.args[0].sum().item() for each in drawn}) == 4
    assert all("mask" in each.kwargs for each in drawn)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (BY_HAND, "correct"),
        (BY_HAND.replace("y if mask is None else y * mask[..., None]", "y"), "incorrect"),
        ("from shop.layers.mixer import Mixer\nclass ModelNew(Mixer): ...", "invalid"),
    ],
    ids=["right", "ignores_the_mask", "wrong_constructor"],
)
def test_candidates_are_judged(captured, judge, source, status):
    verdict = judge(captured[0], source)
    assert verdict.status == status, verdict.feedback


@pytest.mark.gpu
def test_a_module_captured_on_the_cpu_is_judged_on_a_gpu(captured, judge):
    verdict = judge(captured[0], BY_HAND, device="cuda")
    assert verdict.status == "correct", verdict.feedback


def test_a_candidate_may_begin_as_a_copy_of_the_problem(captured, judge):
    verdict = judge(captured[0], (captured[0] / "problem.py").read_text() + "\nModelNew = Model\n")
    assert verdict.status == "correct", verdict.feedback


def test_a_function_of_a_script_with_objects_in_and_out(write, tmp_path, judge):
    command = [sys.executable, write("train.py", SCRIPT), tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    candidate = """
        from captured_script import Pair
        class ModelNew(Model):
            def forward(self, pair): return Pair(pair.left * pair.left, 1 + pair.right)
    """
    assert judge(tmp_path / "out", candidate).status == "correct"
    assert "output.left" in judge(tmp_path / "out", candidate.replace("left * ", "left + ")).feedback


@pytest.mark.parametrize(
    ("module", "calls", "message"),
    [
        (lambda x: x, [torch.ones(2)], "top level"),
        (torch.nn.Bilinear(2, 2, 2), [torch.ones(2), torch.ones(2)], "one item for each call"),
        (torch.nn.ReLU(), [], "At least one"),
    ],
)
def test_what_cannot_be_captured_leaves_nothing(module, calls, message, tmp_path):
    with pytest.raises(ProblemError, match=message):
        capture(module, calls, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_package_behind_a_pth_file_is_left_where_it_is_installed(write, tmp_path):
    block = "import torch\nclass Block(torch.nn.Module):\n    def forward(self, x): return x\n"
    for folder, name in [("shared", "library"), ("shared", "mine"), ("vendored", "inserted")]:
        (tmp_path / folder / name).mkdir(parents=True)
        (tmp_path / folder / name / "__init__.py").write_text(block)
        if name != "mine":
            (tmp_path / folder / f"{name}-1.0.dist-info").mkdir()
            (tmp_path / folder / f"{name}-1.0.dist-info/RECORD").write_text(f"{name}/__init__.py,,\n")
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    ours = "; ".join(f"site.addsitedir({folder!r})" for folder in site.getsitepackages())
    (packages / "more.pth").write_text(f"{tmp_path / 'shared'}\nimport site; {ours}\n")
    script = f"""
        import sys, torch, kernelloop
        sys.path.append({str(tmp_path / "vendored")!r})
        import inserted, library, mine
        model = torch.nn.Sequential(library.Block(), mine.Block(), inserted.Block())
        kernelloop.capture(model, [torch.randn(3)], sys.argv[1])
    """
    subprocess.run([tmp_path / "env/bin/python", write("script.py", script), tmp_path / "out"], check=True)
    copied = {path.parent.name for path in (tmp_path / "out").rglob("__init__.py")}
    assert copied & {"library", "mine", "inserted"} == {"mine", "inserted"}


def test_other_files_are_never_overwritten(write):
    mine = write("problem.py", "mine")
    with pytest.raises(ProblemError, match="neither empty"):
        capture(torch.nn.ReLU(), [torch.randn(3)], mine.parent)
    assert mine.read_text() == "mine"
