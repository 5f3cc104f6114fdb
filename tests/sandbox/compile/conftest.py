from pathlib import Path

import pytest
from kernelloop.sandbox.compile import intercept
from kernelloop.sandbox.compile.builder import Builder
from kernelloop.sandbox.compile.request import BuildRequest

from kernelloop.settings import cache_folder


@pytest.fixture(scope="session")
def builder(private_folders):
    return Builder(cache_folder())


@pytest.fixture(scope="session")
def build(builder, tmp_path_factory):
    def build(request, **settings):
        return builder.build(request, into=tmp_path_factory.mktemp("into"), **({"arch": None} | settings))

    return build


@pytest.fixture(scope="session")
def source_request():
    """As `cpp_extension.load` of a file in sources/."""

    def source_request(file, **fields):
        text = (Path(__file__).with_name("sources") / file).read_text()
        return BuildRequest(**({"name": Path(file).stem, "files": {file: text}, "sources": [file]} | fields))

    return source_request


@pytest.fixture(scope="session")
def cuda_request():
    """As `load_inline` of a CUDA source that defines `void run(torch::Tensor)`."""

    def cuda_request(cuda, **fields):
        files = {
            "main.cpp": "#include <torch/extension.h>\nvoid run(torch::Tensor x);\n"
            'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\nm.def("run", torch::wrap_pybind_function(run), "run");\n}',
            "cuda.cu": f"#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n{cuda}",
        }
        return BuildRequest(name="small", files=files, sources=list(files), **fields)

    return cuda_request


@pytest.fixture(scope="session")
def import_built():
    def import_built(outcome):
        from torch.utils import cpp_extension

        assert outcome.reply.ok, outcome.log
        return cpp_extension._import_module_from_library(outcome.report.name, outcome.reply.folder, True)

    return import_built


@pytest.fixture
def install():
    """`intercept.install`, undone after the test. Returns `cpp_extension`."""
    from torch.utils import cpp_extension

    before = dict(vars(cpp_extension))

    def install(ask, *, load=True):
        intercept.install(ask, load=load)
        return cpp_extension

    yield install
    vars(cpp_extension).update(before)
