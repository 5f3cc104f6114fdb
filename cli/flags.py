"""The command-line form of `Options`, shared by the commands that judge."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelloop.errors import ProblemError

if TYPE_CHECKING:
    from ..sandbox.options import Options

_PROBLEM = "How the problem is read"

ProblemArgument = Annotated[str, typer.Argument(help="A built-in or registered name, a file or a folder.")]
ServerFlag = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this server's devices. Default: KERNELLOOP_URL.")
]
AllowRead = Annotated[
    list[Path] | None, typer.Option(metavar="PATH", help="A further file or folder that a workload may read.")
]
Accept = Annotated[
    list[str] | None,
    typer.Option(metavar="WARNING", help="Take a kernel in spite of this warning, such as narrow_domain."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
DeviceFlag = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
TargetGpuFlag = Annotated[
    str | None,
    typer.Option(
        metavar="GPU",
        help="Without a GPU, compile for this one, such as H100 or sm_90. Default: KERNELLOOP_TARGET_GPU.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="S", help="Seconds that the candidate may run, builds aside. Default: the problem's, or 180."),
]
RankFlag = Annotated[str, typer.Option(help="call, or device to go by the time on the GPU alone.")]
Build = Annotated[str, typer.Option(help="fast, or stock for torch's own load_inline.")]
RequireCustomKernel = Annotated[
    bool, typer.Option("--require-custom-kernel", help="Refuse a candidate that only calls torch.")
]
Rng = Annotated[str | None, typer.Option(help="stream or distribution.", rich_help_panel=_PROBLEM)]
AllowTf32 = Annotated[
    bool | None,
    typer.Option("--allow-tf32/--no-tf32", help="Default: for convolutions only.", rich_help_panel=_PROBLEM),
]
PrecisionFlag = Annotated[str | None, typer.Option(help="Cast to fp32, fp16 or bf16.", rich_help_panel=_PROBLEM)]
Backward = Annotated[bool, typer.Option("--backward", help="Check and time gradients.", rich_help_panel=_PROBLEM)]
AllowReusedOutputs = Annotated[
    bool,
    typer.Option(
        "--allow-reused-outputs", help="A call may overwrite an earlier one's result.", rich_help_panel=_PROBLEM
    ),
]
WeightsFlag = Annotated[
    str, typer.Option(help="seed, or copy to load the reference's state_dict.", rich_help_panel=_PROBLEM)
]
CandidateClass = Annotated[str, typer.Option(help="The candidate's class.", rich_help_panel=_PROBLEM)]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=VALUE", help="Override a size. May be repeated.", rich_help_panel=_PROBLEM),
]
Tolerances = Annotated[
    list[str] | None,
    typer.Option(
        "--tolerance",
        metavar="PRECISION=ATOL[,RTOL]",
        help="A fixed bound, such as fp16=2e-2. RTOL defaults to ATOL.",
        rich_help_panel=_PROBLEM,
    ),
]


def make_options(*, sizes: list[str] | None = None, tolerances: list[str] | None = None, **others: Any) -> "Options":
    """Takes the flags' values under the names of `Options`. Raises `ProblemError` for a bad one."""
    from pydantic import ValidationError

    from ..sandbox.options import Options

    bounds = {name: {"atol": parts[0], "rtol": parts[-1]} for name, parts in _pairs(tolerances, "--tolerance").items()}
    shapes = {
        name: parts[0] if len(parts) == 1 else [*filter(None, parts)] for name, parts in _pairs(sizes, "--size").items()
    }
    given = {name: value for name, value in others.items() if value is not None}
    try:
        return Options.model_validate({"sizes": shapes, "tolerances": bounds, **given})
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        flags = {"sizes": "size", "tolerances": "tolerance", "baselines": "baseline", "accept_warnings": "accept"}
        flag = flags.get(field, field).replace("_", "-")
        reason = "use auto, cpu, cuda or cuda:N" if field == "device" else first["msg"].removeprefix("Value error, ")
        flag += " or KERNELLOOP_TARGET_GPU" if field == "target_gpu" else ""
        raise ProblemError(f"--{flag} cannot be {first['input']!r}: {reason}.", "bad_option") from None


def _pairs(texts: list[str] | None, flag: str) -> dict[str, list[str]]:
    for text in texts or []:
        if "=" not in text:
            raise ProblemError(f"{flag} takes NAME=VALUE, not {text!r}.", "bad_option")
    return {name: value.strip("()[]").split(",") for name, _, value in (text.partition("=") for text in texts or [])}
