"""examples/finetune.py, with the real distilgpt2 from the local Hugging Face cache."""

import contextlib
import importlib.util
import io
import os
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch
import tqdm
import transformers
from huggingface_hub import try_to_load_from_cache

import ranks
from launcher import free_port, torchrun

ranks.preload("gradcoord.torch", "transformers.models.gpt2.modeling_gpt2")

SCRIPT = Path(__file__).parents[3] / "examples" / "finetune.py"
MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
LINES = [
    "Rain.",
    "The ferry leaves at six, unless the wind turns and the harbour master closes the channel.",
    "We waited.",
    "Nobody at the café could say when the next one would come.",
]
# One step takes all four lines, so the second sees the same text again.
SHORT_RUN = ["--steps", "2", "--max-tokens", "16"]


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("finetune", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def distilgpt2():
    paths = [try_to_load_from_cache(MODEL, name) for name in FILES]
    if not all(isinstance(path, str) for path in paths):
        pytest.skip(f"{MODEL} is not cached. Fetch it with: hf download {MODEL} {' '.join(FILES)}")
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def tiny(distilgpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(distilgpt2).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(LINES), encoding="utf-8")
    return path


def table(output):
    rows = [line.split() for line in output[output.index("step  tokens") :].splitlines()[1:]]
    columns = ("step", "tokens", "loss", "stock loss", "norm", "stock norm")
    return [dict(zip(columns, map(float, row), strict=True)) for row in rows]


def first_step(folder, microbatches):
    """What the table's first row should hold, from one float64 process with no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float64)
    losses = []
    for line in LINES:
        tokens = torch.tensor(tokenizer.encode(line + tokenizer.eos_token)[:17])
        log_probabilities = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        losses.append(-log_probabilities.gather(1, tokens[1:, None]))

    def norm(loss):
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        return torch.stack([gradient.norm() for gradient in gradients]).norm().item()

    whole = torch.cat(losses).mean()
    mean_of_means = torch.stack(
        [torch.cat([losses[line] for line in lines]).mean() for lines in microbatches]
    ).mean()
    return {
        "step": 1,
        "tokens": sum(map(len, losses)),
        "loss": pytest.approx(whole.item(), rel=1e-5),
        "norm": pytest.approx(norm(whole), rel=1e-5),
        "stock loss": pytest.approx(mean_of_means.item(), rel=1e-5),
        # torch adds up the squares in float32.
        "stock norm": pytest.approx(norm(mean_of_means), rel=1e-2),
    }


def test_distilgpt2_under_torchrun_prints_the_whole_batchs_loss_and_norm(distilgpt2, text):
    first, second = table(
        torchrun(SCRIPT, text, *SHORT_RUN, "--microbatches", "1", env={"HF_HUB_OFFLINE": "1"})
    )
    assert first == first_step(distilgpt2, [(0, 2), (1, 3)])
    assert second["loss"] < first["loss"]
    assert second["stock loss"] < first["stock loss"]  # The second copy follows the weights.


def run_as_rank(rank, port, arguments):
    """As under torchrun, without the seconds that new interpreters spend on imports."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv = [str(SCRIPT), *map(str, arguments)]
    tqdm.tqdm.set_lock(threading.RLock())  # A rank that is killed would leave a semaphore behind.
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return output.getvalue()


def run_alone(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, arguments)])
    example.main()


def test_fsdp_and_a_lone_process_train_and_save_the_same_model(
    example, tiny, text, tmp_path, monkeypatch, capsys
):
    options = [text, *SHORT_RUN, "--model", tiny, "--batch-size", 1, "--learning-rate", 0.01]
    fsdp = [*options, "--output", tmp_path / "sharded", "--parallel", "fsdp"]
    sharded = table(ranks.run_ranks(run_as_rank, 2, free_port(), fsdp, process_group=False)[0])
    run_alone(example, monkeypatch, *options, "--output", tmp_path / "alone", "--microbatches", 4)
    alone = table(capsys.readouterr().out)
    assert sharded[0] == first_step(tiny, [(0,), (1,), (2,), (3,)])
    assert alone[0] == first_step(tiny, [(0,), (1,), (2,), (3,)])
    assert sharded[1] == pytest.approx(alone[1], rel=1e-4)

    tokens = torch.arange(8)[None]
    start, *tuned = (
        transformers.GPT2LMHeadModel.from_pretrained(folder)(tokens).logits
        for folder in (tiny, tmp_path / "sharded", tmp_path / "alone")
    )
    assert (tuned[0] - tuned[1]).norm() < 1e-3 * (tuned[0] - start).norm()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_ends_blank_lines_and_a_byte_order_mark(example, text, newline, encoding):
    text.write_bytes((newline.join(LINES) + newline).encode(encoding))
    assert example.read_lines(text, 4) == LINES


BAD_FILES = {
    "missing": (None, "cannot read .*text.txt: No such file"),
    "empty": (b"", "text.txt has 0 lines of text, but one step takes 4"),
    "blank": (b"\xef\xbb\xbf \r\n\r\n", "has 0 lines"),
    "short": (b"a\nb\nc\n", "has 3 lines of text, but one step takes 4"),
    "latin-1": ("\n".join(LINES).encode("latin-1"), "text.txt, line 4, is not UTF-8"),
    "utf-16": ("\n".join(LINES).encode("utf-16"), "text.txt, line 1, is not UTF-8"),
    "padded": (b"a\nb\nc\nd\n" + bytes(504), "text.txt is not text"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named(example, tmp_path, monkeypatch, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_alone(example, monkeypatch, tmp_path / "text.txt")


def test_a_folder_with_no_model_is_named(example, text, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=f"cannot load --model {tmp_path}"):
        run_alone(example, monkeypatch, text, "--model", tmp_path)


def test_bad_options_are_refused_before_training(example, text, monkeypatch, capsys):
    for option, value in (("--batch-size", 0), ("--learning-rate", "nan"), ("--output", text)):
        with pytest.raises(SystemExit):
            run_alone(example, monkeypatch, text, option, value)
        assert f"error: {option} must be" in capsys.readouterr().err
