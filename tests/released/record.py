"""Records a release: `python tests/released/record.py COMMIT`, with that commit installed.

It writes `COMMIT.zip`, which holds what a user of that release has stored.
"""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import kernelloop.agent
from surface import CANDIDATE, PROBLEM, TESTS, kernelloop_in

SAMPLES = TESTS / "samples"


def store(folder, stored):
    def run(*arguments):
        done = kernelloop_in(folder, *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    script = (
        f"import sys; sys.path.insert(0, {str(SAMPLES / 'project')!r})\n{(SAMPLES / 'swap_captured.py').read_text()}"
    )
    subprocess.run([sys.executable, "-c", f"{script}\ncapture()"], cwd=stored, check=True)
    native = (SAMPLES / "affine.cpp").read_text()
    (folder / "backward.cpp").write_text(native.replace('m.def("forward", &forward);', ""))
    (folder / "scale.py").write_text("from reference import ref_kernel as custom_kernel\n")
    cpu, short = ["--device", "cpu"], ["--attempts", "1", "--eager-only"]
    run("check", stored / "mixer", SAMPLES / "mixer_candidate.py", *cpu)
    run("export", stored / "mixer", stored / "fast")
    run("check", SAMPLES / "robust", SAMPLES / "affine.cpp", *cpu)
    run("check", SAMPLES / "robust", "backward.cpp", *cpu)
    run("optimize", PROBLEM, "--from", CANDIDATE, *short, *cpu)
    run("optimize", SAMPLES / "gpumode/set/scale_py", "--from", "scale.py", *short, *cpu)
    run("problems", "import", PROBLEM, "--name", "mine")
    (stored / "mine.py").write_text((SAMPLES / "paced.py").read_text().replace("+ 0.05", "+ 0"))
    (folder / "quick.py").write_text("class ModelNew(Model):\n    def forward(self, x):\n        return x + x\n")
    run("profile", stored / "mine.py", "--out", stored / "targets", *cpu)
    study = ["--only", "Slow", "--from", "quick.py", "--out", stored / "fast_paced", "--json"]
    (stored / "study.json").write_text(run("optimize", stored / "mine.py", *study, *short, *cpu))
    (stored / "attempts.jsonl").write_text(run("attempts", "dump", "--source"))
    with contextlib.closing(sqlite3.connect(folder / "home/kernelloop.db")) as database:
        database.executescript("DELETE FROM workers")
        database.execute("VACUUM INTO ?", [str(stored / "kernelloop.db")])
    (stored / "prompts").mkdir()
    for template in Path(kernelloop.agent.__file__).parent.rglob("*.j2"):
        if template.parent.name == "prompts" or template.name == "candidate.py.j2":
            shutil.copy(template, stored / "prompts")
    for cache in list(stored.rglob("__pycache__")):
        shutil.rmtree(cache)


if __name__ == "__main__":
    stem = Path(__file__).with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as kept:
        store(Path(work), Path(kept))
        shutil.make_archive(str(stem), "zip", kept)
