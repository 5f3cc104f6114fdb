"""Routes for the data files of problems, which are streamed both ways."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from kernelloop.errors import Refused

from ...problems.blobs import Blob
from ..records.problems import SHA256, StoredBlob
from .context import Acting

PathDigest = Annotated[str, Path(pattern=SHA256, description="The SHA-256 of the content.")]
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}

router = APIRouter(prefix="/v1/blobs", tags=["problems"])


@router.put("/{digest}", openapi_extra={"requestBody": _BYTES})
async def upload_blob(digest: PathDigest, request: Request, gateway: Acting) -> StoredBlob:
    """The body is the file. It is kept for a day, or for as long as a problem names it under `blobs`."""
    loop, body = asyncio.get_running_loop(), request.stream()

    async def receive() -> bytes:
        return await anext(body, b"")

    def read() -> Iterator[bytes]:
        try:
            while chunk := asyncio.run_coroutine_threadsafe(receive(), loop).result():
                yield chunk
        except ClientDisconnect:
            raise Refused("The upload was cut off.", "cut_off") from None

    # Not in the pool that answers other requests, which slow uploads would use up.
    return StoredBlob.of(await asyncio.to_thread(lambda: gateway.blobs.upload(Blob(read, 0, digest))))


@router.post("/{digest}/claim")
def claim_blob(digest: PathDigest, gateway: Acting) -> StoredBlob:
    """Use a file of yours again without sending it. After a 404, upload it."""
    return StoredBlob.of(gateway.blobs.claim(digest))


@router.get("/{digest}", response_class=StreamingResponse, responses={200: _BYTES})
def download_blob(digest: PathDigest, gateway: Acting) -> StreamingResponse:
    """For its owners and for admins. Anyone else gets a 404."""
    return download(gateway.blobs.get(digest))


def download(blob: Blob) -> StreamingResponse:
    headers = {"Content-Length": str(blob.size), "Content-Disposition": "attachment"}
    return StreamingResponse(blob.chunks(), headers=headers, media_type="application/octet-stream")
