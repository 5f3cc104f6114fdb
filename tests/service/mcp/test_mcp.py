"""The MCP server, driven by the official client."""

import asyncio
import os
import sys

import pytest
from kernelloop.sandbox.options import Options
from kernelloop.service.library.local import LocalGateway
from kernelloop.service.mcp.server import make_server
from mcp import Client, StdioServerParameters

pytestmark = pytest.mark.slow


@pytest.fixture
def gateway():
    with LocalGateway() as gateway:
        yield gateway


async def call(client, tool, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    while result.is_error and "same call again" in result.content[0].text:
        result = await client.call_tool(tool, arguments)
    assert bool(result.is_error) == fails, result.content
    return result.structured_content or result.content[0].text


async def read(client, **arguments):
    while "The same call again adds" in (text := await call(client, "read_problem", **arguments)):
        pass
    return text


async def judged(client, **arguments):
    result = await call(client, "compile_kernel", **arguments)
    while result["state"] != "done":
        result = await call(client, "wait_for_verdict", id=result["id"])
    return result


def test_an_agent_goes_from_a_problem_to_an_export_over_stdio(samples, direct, tmp_path):
    arguments = ["-m", "kernelloop.cli.main", "mcp", "--device", "cpu", "--problem", str(samples / "wasteful.py")]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ), cwd=tmp_path)

    async def session():
        async with Client(server) as client:
            problem = await read(client)
            assert all(part in problem for part in ("detours", "float32[8, 16]", "aten::neg", "class ModelNew"))

            wrong = direct.replace("return", "print('look here', x.shape[0])\n        return 1 +")
            first = await judged(client, kernel_code=wrong, stop_after="check")
            assert first["status"] == "incorrect" and "look here 8" in first["output"]

            second = await judged(client, file=str(samples / "direct.py"))
            assert (second["status"], second["parent"]) == ("correct", first["id"])
            assert "parent was incorrect" in second["against_parent"] and "aten::linear" in str(second["profile"])

            edited = await call(client, "edit_kernel", old_text="* self", new_text="+ self", stop_after="check")
            assert edited["parent"] == second["id"] and edited["status"] in ("incorrect", None)
            assert "cp.async" in await call(client, "search_knowledge", query="ampere")

            best = await call(client, "get_attempt")
            assert best["status"] == "correct" and "class ModelNew" in best["source"]
            await call(client, "export_attempt", folder="fast", id=second["id"])

    asyncio.run(session())
    assert (tmp_path / "fast/kernel.py").read_text() == direct


def test_a_slow_verdict_gives_an_id_and_mistakes_are_explained(gateway, samples):
    async def session():
        async with Client(make_server(gateway, options=Options(device="cpu"), call_seconds=2)) as client:
            await call(client, "add_problem", name="mine", source=(samples / "double.py").read_text())
            assert (await call(client, "list_problems", match="twice"))["problems"] == {"mine": "Twice the input."}

            slow = "import time\ntime.sleep(3)\nclass ModelNew(Model): ..."
            result = await call(client, "compile_kernel", kernel_code=slow, problem="mine", stop_after="check")
            assert result["status"] is None and "wait_for_verdict" in result["feedback"]
            while result["state"] != "done":
                result = await call(client, "wait_for_verdict", id=result["id"])
            assert result["status"] == "correct"

            failing = (samples / "double.py").read_text().replace("return", "return 1 / 0 +", 1)
            await call(client, "add_problem", name="never_run", source=failing)
            for tool, arguments, cause in [
                ("read_problem", {"problem": "never_run", "backend": "cuda"}, "needs a GPU"),
                ("compile_kernel", {"kernel_code": "x"}, "Name a problem"),
                ("compile_kernel", {"kernel_code": "x", "problem": "gibs"}, "Did you mean gibbs"),
                ("compile_kernel", {"problem": "mine"}, "either kernel_code or file"),
                ("compile_kernel", {"problem": "mine", "file": "absent.py"}, "no file"),
                ("wait_for_verdict", {"id": "absent"}, "absent"),
                ("get_attempt", {"problem": "swiglu"}, "No attempt"),
                ("add_problem", {"name": "bad", "source": "x = 1"}, "Model"),
            ]:
                assert cause in await call(client, tool, fails=True, **arguments)

    asyncio.run(session())


def test_an_agent_profiles_a_workload_and_reads_a_targets_problem(gateway, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def session():
        async with Client(make_server(gateway, options=Options(device="cpu"))) as client:
            study = await call(client, "profile_workload", workload=str(samples / "paced.py"))
            while study["state"] == "running":
                study = await call(client, "wait_for_workload", id=study["id"])
            slow = next(each for each in study["progress"]["profile"]["targets"] if each["name"] == "Slow")
            assert "class Slow" in (text := await read(client, problem=slow["problem"])) and "call=call" not in text
            assert "float32[1, 8]" in text and "float32[128, 8]" in text, "The ends of its range are named too."
            await call(client, "export_workload", id=study["id"], folder="fast", fails=True)
            assert not (tmp_path / "fast").exists()

    asyncio.run(session())
