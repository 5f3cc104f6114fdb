"""What `kernelloop bench` does with its arguments: judges the samples that are left, and scores them all."""

import hashlib
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from kernelloop.errors import InvalidCandidate, ProblemError

from ...problems.source.catalog import resolve_problem
from ...problems.source.problem_sets import find_kernelbench, kernelbench_name
from ...problems.source.run_folder import Sample, find_samples
from ...problems.spec import Problem
from ...problems.text import clean_candidate, decode_source
from ...sandbox.options import Options
from ...sandbox.verdict import CHECKER_VERSION, verdict_for
from ...service.gateway import Gateway
from ...service.library.connect import open_gateway
from ...service.records.attempts import Details
from ..views.bench_results import Journal, Result, Scores, score, write_eval_results

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class _Job:
    sample: Sample
    problem: Problem
    source: str
    key: str


def judge_folder(
    run: Path,
    options: Options,
    *,
    kernelbench: Path | None,
    level: int | None,
    out: Path | None,
    jobs: int,
    server: str | None,
    as_json: bool,
) -> int:
    """Judges the samples that have no verdict yet, and prints the scores. Returns the exit code."""
    samples = find_samples(run, level)
    out = out or run
    journal = _open_journal(out)
    with open_gateway(server, warm=True, device=options.device) as gateway:
        problems, level_size = _problems_of(samples, kernelbench or run.resolve().parent.parent, gateway)
        every_job = _jobs(samples, problems, options, gateway)
        settled = journal.settled()
        results = {job.sample: settled[job.key] for job in every_job if job.key in settled}
        left = [job for job in every_job if job.sample not in results]
        try:
            _judge_with_progress(_judged(left, options, gateway, jobs), results, len(samples), journal)
        except KeyboardInterrupt:
            print(f"Stopped after {len(results)} of {len(samples)}. Run it again to go on.", file=sys.stderr)
            return 130
    path = write_eval_results(out, results)
    scores = score(results, level_size)
    if as_json:
        print(scores.model_dump_json(ensure_ascii=True))
    else:
        _show_scores(scores, path)
    # A wrong sample is a result. Only one that could not be judged makes the command fail.
    codes = {result.verdict.exit_code for result in results.values()}
    return next((code for code in (3, 2, 4) if code in codes), 0)


def _open_journal(out: Path) -> Journal:
    try:
        out.mkdir(parents=True, exist_ok=True)
        return Journal(out)
    except OSError as error:
        raise ProblemError(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.") from None


def _problems_of(samples: list[Sample], checkout: Path, gateway: Gateway) -> tuple[dict[int, Problem], int]:
    """The problems that the samples answer, by number, and how many their level has."""
    level = samples[0].level
    paths = find_kernelbench(checkout)
    known = list(paths) or [each.name for each in gateway.problems()]
    names = {sample.problem: kernelbench_name(level, sample.problem) for sample in samples}
    if missing := [name for name in names.values() if name not in known]:
        raise ProblemError(
            f"There is no problem {missing[0]}. Name the KernelBench checkout with --kernelbench DIR, "
            "or register it with `kernelloop problems import DIR`.",
            "unknown_problem",
        )

    def read(name: str) -> Problem:
        return resolve_problem(str(paths[name])).model_copy(update={"name": name}) if paths else gateway.problem(name)

    return {number: read(name) for number, name in names.items()}, sum(name.startswith(f"L{level}-") for name in known)


def _jobs(samples: list[Sample], problems: dict[int, Problem], options: Options, gateway: Gateway) -> list[_Job]:
    hardware = sorted({device.hardware for device in gateway.devices()})
    jobs = []
    for sample in samples:
        problem, source = problems[sample.problem], decode_source(sample.path.read_bytes())
        facts = [problem.digest, sample.sample, source, options.model_dump_json(), hardware, CHECKER_VERSION]
        jobs.append(_Job(sample, problem, source, hashlib.sha256(ascii(facts).encode()).hexdigest()))
    return jobs


def _judged(
    jobs: list[_Job], options: Options, gateway: Gateway, window: int
) -> Generator[tuple[Sample, Result], None, None]:
    """Results as they come. Samples go in by problem, which keeps its judge warm."""
    waiting, running = jobs[::-1], dict[str, _Job]()
    try:
        while waiting or running:
            while waiting and len(running) < window:
                job = waiting.pop()
                try:
                    source = clean_candidate(job.source)
                except InvalidCandidate as error:
                    yield job.sample, Result(key=job.key, verdict=verdict_for(error))
                    continue
                details = Details(labels={"sample": job.sample.path.name}, priority=-1)
                running[gateway.submit(job.problem, source, options, details).id] = job
            finished = [attempt for attempt in map(gateway.get, running) if attempt.verdict]
            for attempt in finished:
                assert attempt.verdict is not None
                job = running.pop(attempt.id)
                yield job.sample, Result(key=job.key, attempt=attempt.id, verdict=attempt.verdict)
            if running and not finished:
                gateway.wait(next(iter(running)), _POLL_SECONDS)
    finally:
        for attempt_id in running:
            gateway.cancel(attempt_id)


def _judge_with_progress(
    arriving: Generator[tuple[Sample, Result], None, None], results: dict[Sample, Result], total: int, journal: Journal
) -> None:
    console = Console(stderr=True, highlight=False, markup=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with closing(arriving), Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Judging", total=total, completed=len(results))
        for sample, result in arriving:
            journal.add(result)
            results[sample] = result
            verdict = result.verdict
            detail = f"{verdict.speedup['eager'].ratio:.2f}x" if verdict.speedup else verdict.code or ""
            name = kernelbench_name(sample.level, sample.problem)
            console.print(f"{len(results)}/{total} {name} sample {sample.sample}: {verdict.status} {detail}".rstrip())
            progress.advance(bar)


def _show_scores(scores: Scores, path: Path) -> None:
    print(f"{scores.samples} samples: " + ", ".join(f"{count} {status}" for status, count in scores.statuses.items()))
    table = Table("p", *scores.fast_p, box=None, pad_edge=False)
    table.add_row(f"fast_p, of {scores.problems} in the level", *(f"{x:.1%}" for x in scores.fast_p.values()))
    if scores.attempted < scores.problems:
        table.add_row(
            f"fast_p, of {scores.attempted} attempted", *(f"{x:.1%}" for x in scores.fast_p_of_attempted.values())
        )
    Console().print(table)
    print(", ".join(f"pass@{k} {share:.1%}" for k, share in scores.pass_at_k.items()))
    if "built" in scores.statuses:
        print("Samples that were only built count as failures. Judge them on a GPU for real scores.")
    if "infra_error" in scores.statuses:
        print("Samples with infra_error were not judged, and are left out. Run the same command to try them again.")
    print(f"Wrote {path}")
