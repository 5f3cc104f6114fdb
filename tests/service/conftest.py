import contextlib

import pytest
from kernelloop.problems.source.catalog import problem_from_source
from kernelloop.service.app.changes import Changes
from kernelloop.service.app.core import Service
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.records.common import OWNER
from kernelloop.service.store.db.database import Database
from service_doubles import IdleWorker
from service_harness import PROBLEM, PostgreSQL, Served


@pytest.fixture(scope="session")
def postgresql():
    pytest.importorskip("psycopg", reason="needs psycopg: pip install '.[postgres]'")
    if PostgreSQL.binaries is None:
        pytest.skip("needs PostgreSQL's server programs")
    with contextlib.closing(PostgreSQL()) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as database:
        yield database


@pytest.fixture
def problem():
    return problem_from_source("relu", PROBLEM)


@pytest.fixture
def gateway(database, problem):
    """The owner's, with the problem `relu` registered and no worker: a test plays that part itself."""
    gateway = DirectGateway(Service(database, IdleWorker(), Changes()), OWNER)
    gateway.add_problem(problem)
    return gateway


@pytest.fixture
def start_server(tmp_path):
    with contextlib.ExitStack() as servers:
        yield lambda *flags, env=None: servers.enter_context(
            contextlib.closing(Served(tmp_path / "home", *flags, env=env))
        )


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One that really judges, with the problem `relu` registered."""
    with contextlib.closing(Served(tmp_path_factory.mktemp("server"), env={"CUDA_VISIBLE_DEVICES": ""})) as served:
        served.http.post("/v1/problems", json={"name": "relu", "source": PROBLEM}).raise_for_status()
        yield served
