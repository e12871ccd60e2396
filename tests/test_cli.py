import json

import pytest
import transformers

from lightning_offload.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(num_hidden_layers=8, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    return str(folder)


def run_json(capsys, *args):
    status = main(["plan", *args, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_table(folder, capsys):
    assert main(["plan", folder, "--max-memory", "0=8GiB,cpu=8GiB"]) == 0
    table = capsys.readouterr().out
    assert all(text in table for text in ("model.layers.0-7", "lm_head", "smallest budget", "disk written"))


@pytest.mark.parametrize(
    "sizes", ["0=8GiB,cpu=9GB", "cuda:0 = 8 gib, CPU = 9 GB,", "0=8GiB cpu=9GB", '{"0": "8GiB", "cpu": 9e9}']
)
def test_budgets_as_people_type_them(folder, capsys, sizes):
    assert run_json(capsys, folder, "--max-memory", sizes)[1]["budgets"] == {"0": 2**33, "cpu": 9 * 10**9}


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--optimizer paged_adamw_8bit", "--optimizer adamw-8bit"),
        ("--optimizer Adam8bit", "--optimizer adamw-8bit"),
        ("--optimizer=adamw_torch_fused", "--optimizer adamw"),
        ("--optimizer none --quantize BNB_4bit", "--optimizer none --quantize bnb-4bit"),
        ("--max_memory=0=8GiB --machine NVIDIA_GeForce_RTX_4090", "--max-memory 0=8GiB"),
    ],
)
def test_names_as_people_type_them(folder, capsys, typed, plain):
    first, second = (run_json(capsys, folder, "--machine", "4090", *each.split()) for each in (typed, plain))
    assert first == second and first[0] == 0


@pytest.mark.parametrize("count", ["2k", "2,048", "2048.0"])
def test_a_count_that_could_mean_several(folder, capsys, count):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", folder, "--sequence-length", count])
    assert "digits alone" in capsys.readouterr().err


def test_precision_sets_the_dtype_whatever_the_config_says(folder, capsys):
    args = folder, "--max-memory", "0=80GiB", "--optimizer", "None"
    full, half = (run_json(capsys, *args, "--precision", name)[1]["resident"]["0"] for name in ("32", "bf16-true"))
    assert full == 2 * half


def test_maps_go_back_in(folder, capsys):
    args = folder, "--max-memory", "0=8GiB,cpu=8GiB"
    device_map = run_json(capsys, *args)[1]["device_map"]
    assert run_json(capsys, *args, "--device-map", json.dumps(device_map))[1]["device_map"] == device_map
    assert run_json(capsys, *args, "--device-map", "lm_head=0,=disk")[1]["device_map"] == {
        "model": "disk",
        "lm_head": 0,
    }


def test_a_small_budget_reports_one_that_works(folder, capsys):
    status, error = run_json(capsys, folder, "--max-memory", "0=1MiB,cpu=64GiB")
    assert (status, error["place"]) == (1, 0)
    assert run_json(capsys, folder, "--max-memory", f"0={error['smallest']},cpu=64GiB")[0] == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--max-memory", "cpu=1,5GB"], "comma"),
        (["--max-memory", "0=1GB,0=2GB"], "twice"),
        (["--max-memory", "24GiB"], "names no place"),
        (["--max-memory", "{0: 1GB}"], "not JSON"),
        (["--device-map", "lm_haed=0"], "Did you mean 'lm_head'"),
        (["--no-split", "Nothing"], "no such module"),
        (["--batch-size", "4"], "needs a sequence_length"),
        (["--machine", "3090"], "'4090' or 'H100'"),
        (["--optimizer", "sophia"], "'adamw-8bit'"),
        (["--lora", "8", "--quantize", "4bit"], "'nf4', 'bnb-4bit'"),
        (["--lora", "0"], "not a rank"),
        (["--lora-targets", "q_proj"], "needs a rank"),
        (["--lora", "8", "--lora-targets", "nothing"], "not found"),
    ],
)
def test_bad_options(folder, capsys, args, cause):
    assert main(["plan", folder, *args]) == 2
    assert cause in capsys.readouterr().err


def test_bad_models(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "missing")]) == main(["plan", str(tmp_path)]) == 2
    (tmp_path / "config.json").write_text("{")
    assert main(["plan", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("does not exist", "no config.json", "not a valid JSON"))


def test_a_batch_gives_the_answers(folder, capsys):
    args = folder, "--machine", "4090", "--precision", "bf16-mixed", "--sequence-length", "1024", "--batch-size", "2"
    assert main(["plan", *args, "--max-memory", "cpu=8GiB"]) == 0
    text = capsys.readouterr().out
    answers = ("A batch of 2 fits", "the largest that does", "a step takes", "Limited by", "TB a day", "avoid the disk")
    assert all(answer in text for answer in answers) and "Not counted" not in text
    plain, checkpointed = (run_json(capsys, *args, *more)[1] for more in ((), ["--gradient-checkpointing"]))
    assert plain["time"]["seconds"] == pytest.approx(sum(plain["time"]["parts"].values()))
    assert 5 * checkpointed["batch"]["saved"]["model.layers.3"] < plain["batch"]["saved"]["model.layers.3"]
    status, error = run_json(capsys, *args, "--batch-size", "512")
    assert status == 1 and "The largest batch that fits is" in error["error"]


def test_lora_and_a_quantized_base(folder, capsys):
    args = folder, "--machine", "H100", "--precision", "bf16-true", "--sequence-length", "128", "--lora", "8"
    lora, qlora, few = (
        run_json(capsys, *args, *more)[1]["resident"]["0"]
        for more in ((), ["--quantize", "NF4"], ["--lora-targets", "q_proj,v_proj"])
    )
    layers, vocabulary = 8 * (4 * 4096**2 + 3 * 4096 * 11008), 2 * 32000 * 4096
    assert few == pytest.approx(2 * (layers + vocabulary) + 8 * (8 * 2 * 8 * 2 * 4096), rel=1e-4)
    assert lora - few == 8 * 8 * 8 * (2 * 2 * 4096 + 3 * (4096 + 11008))
    assert lora - qlora == pytest.approx(layers * (2 - 0.516), rel=1e-3)
