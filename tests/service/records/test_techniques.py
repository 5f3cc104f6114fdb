import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.service.records.techniques import find_techniques


def found(source):
    return {each.tag: (each.line, each.value) for each in find_techniques(source)}


@pytest.mark.parametrize(
    ("line", "tag", "value"),
    [
        ("#define BLOCK_M 128", "tile-m", "128"),
        ("constexpr int BN = 64;", "tile-n", "64"),
        ("triton.Config({'BLOCK_SIZE_K': 32}),", "tile-k", "32"),
        ("kernel[grid](x, n // BLOCK, num_warps=8)", "num-warps", "8"),
        ("kernel[n // BLOCK + 1,](x, num_stages=3)", "stages", "3"),
        ("const float4 v = in[i];", "vector-width", "float4"),
        ('asm volatile("wgmma.fence.sync.aligned;");', "wgmma", None),
        ('asm volatile("cp.async.cg.shared.global [%0], [%1], 16;");', "async-copy", None),
        ("alpha = tl.exp(m_i - m_new)", "online-softmax", None),
        ("  #pragma unroll", "unroll", None),
        ("/* tiles */ extern __shared__ float s[];", "shared-memory", None),
    ],
)
def test_a_tag_cites_the_first_line_that_shows_it(line, tag, value):
    assert found(f"import torch\n{line}\n{line}\n")[tag] == (2, value)


@pytest.mark.parametrize(
    "source",
    [
        "# __shared__ would help",
        "x = 1  # no atomicAdd",
        "// __shared__",
        "int i;  // try float4",
        "/* one day:\n   __shared__ tiles\n*/",
        'def f():\n    """Unlike\n    torch.compile."""',
    ],
)
def test_comments_show_nothing(source):
    assert found(source) == {}


def test_code_in_a_string_counts():
    assert found('SOURCE = """\n__shared__ int a;\n"""\nf = torch.compile(g)') == {
        "shared-memory": (2, None),
        "torch-compile": (4, None),
    }


@given(st.lists(st.sampled_from(["__shared__", "\n", "/*", "*/", "//", "#", '"""', " ", "BM", "=", "4", "\0", "\f"])))
def test_a_cited_line_holds_what_it_is_cited_for(pieces):
    source = "".join(pieces)
    for technique in find_techniques(source):
        line = source.split("\n")[technique.line - 1]
        assert all(part in line for part in {"shared-memory": ["__shared__"], "tile-m": ["BM", "4"]}[technique.tag])
        assert technique.text.isprintable()
