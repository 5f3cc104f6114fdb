"""What the MCP tools answer at once. No worker runs here, so a test plays that part."""

import asyncio

import pytest
from kernelloop.agent.knowledge.library import install_skill
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Environment, Notice, ProblemReport
from kernelloop.service.mcp.server import make_server
from kernelloop.service.store import audits, queue
from mcp import Client
from service_doubles import claim, correct, judged


@pytest.fixture
def session(gateway):
    def session(steps, device="auto"):
        async def run():
            async with Client(make_server(gateway, options=Options(device=device), call_seconds=1.5)) as client:

                async def call(tool, *, fails=False, **arguments):
                    result = await client.call_tool(tool, {"problem": "relu", **arguments})
                    while "Make the same call again" in result.content[0].text:  # On a busy machine.
                        result = await client.call_tool(tool, {"problem": "relu", **arguments})
                    assert bool(result.is_error) == fails, result.content
                    return result.content[0].text

                await steps(call)

        asyncio.run(run())

    return session


@pytest.mark.slow
def test_a_problem_is_given_before_its_reference_has_run_and_the_rest_on_request(gateway, session):
    called = [
        "# lib.bert: Layer.forward\nnorm(x)",
        "# lib.ops: norm\nthe_arithmetic()",
        "# lib.utils: get\nthe_plumbing()",
    ]

    async def steps(call):
        early = await call("read_problem")
        assert all(part in early for part in ("torch.relu(x)", "## Rules", "H100", "still running"))
        job, gpu = claim(gateway), Environment(device="cuda:0", hardware="H100")
        with gateway.service.database.write() as connection:
            queue.complete(connection, job)
            audits.record(connection, job.id, ProblemReport(inputs=["float32[32, 32]"], called=called, environment=gpu))
        later = await call("read_problem")
        assert "float32[32, 32]" in later and "the_arithmetic" in later and "still running" not in later
        assert "the_plumbing" not in later and "the_plumbing" in await call("read_problem", full=True)
        assert claim(gateway) is None, "torch.compile is run only on request."
        assert "torch.compile is still working" in await call("read_problem", compiled=True)

    session(steps)


@pytest.mark.slow
def test_the_rules_are_the_target_gpus_and_the_skill_has_the_same(gateway, session, tmp_path):
    async def steps(call):
        assert "name a target GPU" in await call("read_problem", backend="triton", fails=True)
        assert "name one of" in await call("read_problem", target_gpu="H1000", fails=True)
        text = await call("read_problem", backend="triton", target_gpu="a100")
        assert all(part in text for part in ("A100, compute capability 8.0", "163 KB", "@triton.jit", "current stream"))
        assert claim(gateway, "cpu", ["Some CPU"]) is None, "A reference for a GPU is not run on the CPU unasked."
        rules = text[text.index("## Rules") : text.index("## The form")].strip()
        assert all(word in rules for word in ("strides", "triton.autotune", "KNOBS", "folds_weights"))
        assert rules in (install_skill(tmp_path) / "SKILL.md").read_text()
        assert "C++" in await call("read_problem", backend="cpp")
        await call("compile_kernel", kernel_code="pass")
        assert gateway.get(gateway.attempts().items[0].id).options.target_gpu == "A100"

    session(steps, "cpu")


def test_a_warning_can_be_accepted_for_an_export(gateway, session, tmp_path):
    risky = correct().model_copy(update={"warnings": [Notice(code="narrow_domain", message="Only positive inputs.")]})
    arguments = {"id": judged(gateway, risky), "folder": str(tmp_path / "fast")}

    async def steps(call):
        assert "narrow_domain" in await call("export_attempt", fails=True, **arguments)
        await call("export_attempt", accept=["narrow_domain"], **arguments)

    session(steps)
    assert (tmp_path / "fast/kernel.py").exists()
