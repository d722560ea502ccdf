"""Where `octile tune` gets its shapes: CSV files and models' configs."""

import json
import random
from pathlib import Path

import pytest

from octile._tune.model_config import model_shapes
from octile._tune.shape_file import read_shapes

DATA = Path(__file__).parent / "data"
SAMPLE = (DATA / "shapes.csv").read_text()
SAMPLE_SHAPES = ["16x2112x7168", "128x7168x2048", "masked:32x20x4096x7168", "wgrad:576x7168x4096"]

DEEPSEEK_V3 = {
    "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "intermediate_size": 18432,
    "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
}  # fmt: skip
QWEN3_8B = {
    "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "intermediate_size": 12288,
}  # fmt: skip


@pytest.fixture
def read(tmp_path):
    def read_contents(contents):
        path = tmp_path / "shapes.csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return [str(shape) for shape in read_shapes(path)]

    return read_contents


@pytest.fixture
def shapes_of(tmp_path):
    def model(config, tokens, tensor_parallel=1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return model_shapes(str(tmp_path), tokens, tensor_parallel)

    return model


@pytest.mark.parametrize(
    "contents",
    [
        SAMPLE,
        SAMPLE.upper().replace(",", " , "),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + SAMPLE.replace(",", ";").replace("7168", "7.168").replace("2048", "2048,00"),
        SAMPLE.replace("7168", "7\xa0168").replace("down", "Rückweg").encode("cp1252"),
        SAMPLE.replace("7168", '"7,168.00"').replace("qkv", '"q, k\nand v"'),
        "Our shapes,,\n\n" + SAMPLE.replace("\n", ",,\n,,,\n") + "# the end",
        "\n".join(",".join(reversed(line.split(","))) for line in SAMPLE.splitlines()),
        SAMPLE.replace("layer", "#"),
        SAMPLE.replace("qkv", "#1").replace("down", "# down"),
        "# n, m, k\n# op, k, n, m\n" + SAMPLE.replace("down", "# slow, it seems\ndown"),
        SAMPLE.replace("qkv", '"qkv" ').replace("down", '12" down'),
        SAMPLE.replace("7168", "7\u2019168").encode("cp1252"),
        SAMPLE.replace("7168", "7\xa0168"),
        SAMPLE.replace("down", "слой").encode("cp1251"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.split("down")[0]
        + "k,n,m,op,groups\n2048,7168,128\n"
        + SAMPLE.split("\n")[0]
        + SAMPLE.split("2048")[1],
    ],
    ids=range(19),
)
def test_a_csv_reads_the_same_however_it_was_saved(read, contents):
    assert read(contents) == SAMPLE_SHAPES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("note", ["", "é", "€", "Größe", "\u201cµs\u201d"])
def test_a_short_csv_is_decoded_exactly(read, encoding, note):
    assert read(f"#,m,n,k\n{note},1,2,3".encode(encoding)) == ["1x2x3"]
    with pytest.raises(ValueError, match=f"k is '{note}'"):
        read(f"m,n,k\n1,2,{note}".encode(encoding))


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ("16,128,128", "no header that names the columns m, n and k"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4", "two columns named m"),
        ("m,n,k\n1,2,3\n\n1,2", "line 4: k is ''"),
        ("m,n,k\n1.5,2,3", "m is '1.5'"),
        ("m,n,k\n1,0,3", "n is '0'"),
        ("m,n,k\n1,7.17E+03,3", "n is '7.17E"),
        ("m;n;k\n1;2;4.000", "k is '4.000', which has two readings"),
        ("m,n,k\n1,7,168,512", "more cells than the header"),
        ("groups,m,n,k\n8,1,2,3", "groups is 8 but op is dense"),
        ("op,m,n,k\nmasked,1,2,3", "groups is ''"),
        ("op,groups,m,n,k\nsparse,1,1,2,3", "'sparse' is not one of"),
        (b"PK\x03\x04", "is a workbook"),
        ("", "no header"),
        ("m,n,k\n1,2,3\n#4,5,6", "line 3: m is '#4'"),
        ("m,n,k\n1,2,3\n#N/A,#N/A,#N/A", "line 3: m is '#N/A'"),
        ("4,5,6\nm,n,k\n1,2,3", "line 1: 4x5x6 stands above the header"),
        ('m,n,k,note\n1,2,3,"slow\n4,5,6,fast\n', "line 2: a quote is not closed"),
        ('m;n;k;note\n1;2;3;"slow\n4;5;6;"fast"\n7;8;9', "line 2: a quote is not closed"),
        ('name,m,n,k\n"up,1,2,3\n"down,4,5,6\n', "line 2: a quote is not closed"),
        ('m,n,k\n# say,"hi\n1,2,3\n# there"\n4,5,6', "line 2: a quote is not closed"),
        ('m,n,k,note\n# say,"hi\n1,2,3,there"\n4,5,6', "line 2: a quote is not closed"),
        ("m,n,k,note\n1,1,024,128", "k is '024'; is there a comma"),
        ('m,n,k\n1,2,3\n4,5,"6', "line 3: a quote is not closed"),
        ('"Our shapes\nm,n,k\n1,2,3', "line 1: a quote is not closed"),
        pytest.param('m,n,k\n"' + "1,2,3\n" * 30000, "line 2: .* a quote left open", id="long"),
    ],
)
def test_a_bad_csv_is_explained(read, contents, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(contents)


def test_only_a_header_reorders_the_columns(read):
    assert read("k,n,m\n# as, m, n, k\n3,2,1\n#,m,k,n\n1,4,6,5") == ["1x2x3", "4x5x6"]


def test_a_fuzzed_csv_gives_shapes_or_a_complaint_that_names_it(read):
    draw = random.Random(0)
    pieces = [b"", b"0", b"9" * 5000, "²٣".encode(), *(bytes([c]) for c in b',;"\n\r\0\xff.-:x ')]
    shapes, complaints = [], []
    for _ in range(1000):
        data = bytearray(SAMPLE.encode(draw.choice(["utf-8", "utf-8", "utf-16"])))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(data))
            data[at : at + draw.randrange(3)] = draw.choice(pieces)
        try:
            shapes += read(bytes(data))
        except ValueError as error:
            complaints.append(str(error))
    assert min(len(shapes), len(complaints)) > 100
    assert all("shapes.csv" in complaint for complaint in complaints)


def test_a_model_has_its_layers_apart_and_fused(shapes_of):
    shapes = shapes_of({"text_config": QWEN3_8B}, [16], tensor_parallel=2)
    assert [(shape.n, shape.k) for shape in shapes] == [
        (2048, 4096), (512, 4096), (3072, 4096), (4096, 2048), (6144, 4096), (12288, 4096),
        (4096, 6144),
    ]  # fmt: skip


def test_latent_attention_and_experts(shapes_of):
    shapes = {str(shape) for shape in shapes_of(DEEPSEEK_V3, [1, 128])}
    assert shapes >= {"1x2112x7168", "1x576x7168", "1x24576x1536", "1x32768x512", "1x7168x16384"}
    assert shapes >= {"128x36864x7168", "128x4096x7168", "128x7168x2048"}
    assert {shape for shape in shapes if ":" in shape} == {
        "gated:256x4x2048x7168",
        "contiguous:256x4x4096x7168",
        "contiguous:256x4x7168x2048",
    }


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ([], "is not a model's config"),
        ({"n_embd": 768}, "has no hidden_size"),
        ({**QWEN3_8B, "hidden_size": "4096"}, "hidden_size is '4096'"),
        ({**QWEN3_8B, "num_attention_heads": 7}, "tensor_parallel is 2; it must divide .* 7 heads"),
    ],
)
def test_a_bad_config_is_explained(shapes_of, config, complaint):
    with pytest.raises(ValueError, match=complaint):
        shapes_of(config, [1], tensor_parallel=2)
