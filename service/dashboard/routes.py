"""The dashboard's routes, for the application to include."""

from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse

from kernelloop.errors import NotFound

from .page_route import page_router
from .pages import attempts, catalog, conversations, files, home, login, problems, runs, workloads

_ASSETS = {path.name: path for path in Path(__file__).with_name("static").iterdir()}

router = page_router()
for pages in (login, home, attempts, runs, conversations, workloads, catalog, files, problems):
    router.include_router(pages.router)


@router.get("/static/{name}")
def asset(name: str) -> Response:
    """Needs no token, since the login page uses these."""
    if name not in _ASSETS:
        raise NotFound("There is no such file.")
    return FileResponse(_ASSETS[name], headers={"Cache-Control": "max-age=300"})
