import json

import pytest

from tests.support import architectures, commands, engine
from tests.support.fake_device import FakeDevice, install
from tools.server import flags as server_flags
from tools.server import main as server

TOOLS = ("cli", "bench", "perplexity", "imatrix", "embedding", "server")


@pytest.fixture
def cards(monkeypatch):
    fakes = FakeDevice("Fake0"), FakeDevice("Fake1"), FakeDevice("Other0", 512 << 20, is_gpu=False)
    return install(monkeypatch, *fakes, absences=["There is no driver."])


def tool(name, *arguments):
    done = commands.run_here(f"llama-{name}", *arguments)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder, (shapes, _) = tmp_path_factory.mktemp("mixtral"), architectures.recorded("mixtral")
    return architectures.converted(architectures.write_checkpoint(folder / "mixtral", "mixtral", shapes), "Q8_0")


def completed(path, *arguments):
    status, text, errors = tool("cli", "-m", path, "-no-cnv", "-p", "ab", "-n", "4", "--temp", "0", *arguments)
    assert status == 0, errors
    return text


@pytest.mark.parametrize("name", TOOLS)
def test_every_tool_lists_the_devices_with_no_model(cards, name):
    status, text, _ = tool(name, "--list-devices")
    assert (status, text.splitlines()) == (
        0,
        [
            "Available devices:",
            "  Fake0: the card Fake0 (1024 MiB, 1024 MiB free)",
            "  Fake1: the card Fake1 (1024 MiB, 1024 MiB free)",
            "  Other0: the card Other0 (512 MiB, 512 MiB free), used only when named",
            "There is no driver.",
        ],
    )


def test_the_real_devices_are_listed():
    assert commands.output("llama-cli", "--list-devices").startswith("Available devices:\n  ")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["blk.0 blk.1", "output", ""]),
        ("-ngl 2 -sm none -mg 1", ["", "blk.1 output", ""]),
        ("-ngl all -dev other0 -nkvo", ["", "", "blk.0 blk.1 output"]),
        ("-ts 1,2", ["blk.0", "blk.1 output", ""]),
        ("-dev none -ngl 99", ["", "", ""]),
        ("-dev Fake0 -cmoe", ["output", "", ""]),
        ("-dev Fake0 -ncmoe 1", ["blk.1 output", "", ""]),
        (r"-dev Fake0 -ot blk\.0{1,2}\.=Other0,^output=CPU -ot exps=Fake1", ["", "blk.1", "blk.0"]),
    ],
)
def test_flags_place_the_experts_and_the_output_and_change_no_token(cards, mixtral, flags, expected):
    assert completed(mixtral, *flags.split()) == completed(mixtral, "-ngl", "0")
    ends = ".ffn_up_exps.weight", "output.weight"
    held = [sorted(name for name in card.loaded if name.endswith(ends) and "attn" not in name) for card in cards]
    assert [" ".join(name.removesuffix(ends[0]).removesuffix(".weight") for name in own) for own in held] == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-dev Fake0", [2, 0, 0]),
        ("-dev Fake0 -ngld 0", [1, 0, 0]),
        ("-ts 0,1 -devd Other0", [0, 1, 1]),
        ("-dev Fake0 -cmoed", [1, 0, 0]),
        ("-dev Fake0 -ncmoed 1", [1, 0, 0]),
        ("-ngl 0 -ngld 0 -otd exps=Fake1", [0, 1, 0]),
    ],
)
def test_a_draft_model_has_flags_of_its_own(cards, mixtral, flags, expected):
    completed(mixtral, "-md", mixtral, *flags.split())
    assert [card.loaded["blk.0.ffn_up_exps.weight"] for card in cards] == expected


@pytest.mark.parametrize("name", ["perplexity", "imatrix", "embedding"])
def test_the_other_tools_offload_too(cards, tiny_path, tmp_path, name):
    (tmp_path / "text").write_text("a few words " * 20)
    more = {
        "imatrix": ["-c", 32, "-o", tmp_path / "out.gguf"],
        "perplexity": ["-c", 32],
        "embedding": ["--pooling", "mean"],
    }
    status, _, errors = tool(name, "-m", tiny_path, "-f", tmp_path / "text", "-dev", "Fake1", "-ngl", "2", *more[name])
    assert status == 0, errors
    assert [bool(card.counts["runs"]) for card in cards] == [False, True, False]


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("-ngl many", "auto or all"),
        ("-ngl -3", "auto or all"),
        ("-dev Fake7", "no device Fake7"),
        ("-ot (=CPU", "no regular expression"),
        ("-ot exps", "PATTERN=DEVICE"),
        ("-ot exps=Fake7", "no device Fake7"),
        ("-ts 1,-1", "from 0 up"),
        ("-ts 0,0", "not all 0"),
        ("-ts nan", "from 0 up"),
        ("-mg 2", "main_gpu is 2"),
        ("-sm column", "column"),
        ("-ncmoe -1", "-ncmoe"),
    ],
)
@pytest.mark.parametrize("name", ["cli", "bench"])
def test_bad_values_get_one_line(cards, tiny_path, name, flags, fault):
    flags = flags.replace("0,0", "0/0").replace("1,-1", "1/-1")
    status, text, errors = tool(name, "-m", tiny_path, *flags.split())
    assert (status in (1, 2), text, len(errors.splitlines())) == (True, "", 1)
    assert fault in errors or (name == "bench" and "-ngl" in errors)


def test_the_default_context_shrinks_to_fit_but_a_given_one_is_strict(monkeypatch, tiny_path, tmp_path):
    install(monkeypatch, FakeDevice(total=8 << 20))
    path = engine.rewrite(tiny_path, tmp_path / "long.gguf", {"llama.context_length": 65536})
    arguments = "cli", "-m", path, "-no-cnv", "-p", "ab", "-n", "1", "-ngl", "99"
    status, _, errors = tool(*arguments)
    assert (status, "not the model's 65536, to fit device memory" in errors) == (0, True)
    status, _, errors = tool(*arguments, "-c", "65536")
    assert (status, "Fake0 is out of memory" in errors, "-ngl 1 would fit" in errors) == (1, True, True)
    assert tool(*arguments, "-c", "65536", "-ngl", "auto")[0] == 0


def test_a_draft_model_that_finds_no_room_names_its_own_flag(monkeypatch, tiny_path):
    install(monkeypatch, FakeDevice(total=20_000))
    status, _, errors = tool("cli", "-m", tiny_path, "-md", tiny_path, "-no-cnv", "-p", "ab", "-ngld", "all")
    assert (status, "-ngld 0 would fit" in errors) == (1, True)
    completed(tiny_path, "-md", tiny_path)


def test_the_server_reads_its_variables(cards, monkeypatch, mixtral):
    variables = {
        "DEVICE": "Fake1,Other0",
        "N_GPU_LAYERS": "2",
        "TENSOR_SPLIT": "1,1",
        "CPU_MOE": "1",
        "KV_OFFLOAD": "0",
    }
    for name, value in (variables | {"OVERRIDE_TENSOR": "0.attn_q=Fake0", "N_GPU_LAYERS_DRAFT": "all"}).items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    args = server_flags.make_parser().parse(["-m", str(mixtral)])
    assert (server_flags.unused_variables(), args.kv_offload, args.draft_gpu_layers) == ([], False, -2)
    placed = server._load(args).model.placement
    assert [device and device.name for device in placed.layers] == [None, "Fake1", "Other0"]
    assert list(cards[0].loaded) == ["blk.0.attn_q.weight"]
    assert not any("exps" in name for name in cards[1].loaded)


def test_bench_runs_each_division_and_reports_it(cards, mixtral):
    arguments = "bench", "-m", mixtral, "-p", "2", "-n", "0", "-r", "1"
    _, text, _ = tool(
        *arguments, "-o", "json", "-ngl", "0,all", "-dev", "Fake0/Other0,none", "-ts", "1/2", "-nkvo", "1"
    )
    fields = "backends", "gpu_info", "n_gpu_layers", "devices", "tensor_split", "no_kv_offload"
    assert [[result[field] for field in fields] for result in json.loads(text)] == [
        ["CPU", "", 0, "Fake0/Other0", "1.00/2.00", True],
        ["CPU", "", 0, "none", "1.00/2.00", True],
        ["Fake,Other", "the card Fake0, the card Other0", 3, "Fake0/Other0", "1.00/2.00", True],
        ["CPU", "", 0, "none", "1.00/2.00", True],
    ]
    _, text, _ = tool(*arguments, "-ncmoe", "0-1", "-ot", "attn_q=CPU;attn_k=CPU")
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[4:-3]] for line in text.splitlines())
    assert heading == ["backend", "threads", "ngl", "n_cpu_moe", "ot"]
    assert [row[2:] for row in rows] == [["99", count, "attn_q=CPU;attn_k=CPU"] for count in "01"]


def test_a_run_on_the_cpu_imports_nothing_for_dividing(tiny_path):
    source = """
        import sys
        from pyllama_tools.cli.main import main
        main(["-m", sys.argv[1], "-p", "hi", "-n", "1", "-no-cnv", "-dev", "none"])
        names = ("fitting", "footprint", "device_watch", "device_loading", "segments", "split_program", ".gpu")
        print([name for name in sys.modules if name.startswith("pyllama.") and name.endswith(names)], file=sys.stderr)
    """
    assert commands.script(source, tiny_path).stderr.splitlines()[-1] == b"[]"
