import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from kernelloop.service.store import results
from service_harness import PROBLEM, TOKEN

CONFIG = """
[parameters]
token = "{token}"
"query.problem" = "relu"

[[operations]]
include-path-regex = "^/v1/(attempts|audits|runs)$"
include-method = "POST"
parameters = {{ "body.problem" = "relu", "body.device" = "cpu" }}

[[operations]]
include-path-regex = "^/v1/batches/"
parameters = {{ id = "{batch}" }}

[[operations]]
include-path-regex = "^/v1/attempts/.id.$|/verify$"
parameters = {{ id = "{attempt}" }}

[[operations]]
include-path-regex = "^/v1/runs/.id."
parameters = {{ id = "{run}", number = 1 }}
"""


def end_whatever_could_be_waited_on(database, server):
    with database.write() as connection:
        results.cancel(connection)
    for run in server.http.get("/v1/runs", params={"done": False}).json()["items"]:
        server.http.post(f"/v1/runs/{run['id']}/finish", json={"ending": "stopped", "message": ""})


def test_schemathesis_finds_no_server_error_and_no_undescribed_reply(start_server, database, database_url, tmp_path):
    """`KERNELLOOP_TEST_EXAMPLES=200` makes it thorough."""
    pytest.importorskip("schemathesis")
    examples = os.environ.get("KERNELLOOP_TEST_EXAMPLES")
    if examples is None and database_url.startswith("sqlite"):
        pytest.skip("the short form runs on PostgreSQL, which is the stricter about what it stores")
    server = start_server(
        "--slots", "0", env={"KERNELLOOP_DATABASE_URL": database_url, "OPENAI_API_KEY": "", "ANTHROPIC_API_KEY": ""}
    )
    server.http.post("/v1/problems", json={"name": "relu", "source": PROBLEM})
    batch = server.http.post("/v1/batches", json={"attempts": [{"problem": "relu", "source": "pass"}]}).json()
    attempt = batch["attempts"][0]["id"]
    run = server.http.post("/v1/runs", json={"problem": "relu", "hosted": False}).json()["id"]
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(token=TOKEN, attempt=attempt, run=run, batch=batch["id"]))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {TOKEN}", "--seed", "1", "--max-examples", examples or "5"]
    command += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
    command += ["--phases", "coverage,fuzzing" if examples else "fuzzing", "--suppress-health-check", "all"]
    with ThreadPoolExecutor(1) as pool:
        fuzzing = pool.submit(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
        while not wait([fuzzing], 0.3).done:
            end_whatever_could_be_waited_on(database, server)
    result = fuzzing.result()
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
