"""The table task: data directories, the release's download, word vectors, and runs of mapo.py."""

import hashlib
import json
import shutil
import string
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

import mapo
from helpers import assert_rejected, resume, train
from onefile_rl.tasks.wikitables import WikiTables


def save_model(directory, width):
    """Save a tiny, untrained BERT with one piece a character, so that nothing is downloaded."""
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    (directory / "vocab.txt").write_text("\n".join(pieces))
    sizes = {"hidden_size": width, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(pieces), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), width=8)


@pytest.fixture
def settings(model):
    """Write a data directory whose splits ask who won the most and the least gold."""
    rng = np.random.default_rng(0)
    directory = Path("mine")
    directory.mkdir()
    for split in ("train", "dev", "test"):
        lines = ["My questions;;", "Question;TABLE;Answer"]
        for index in range(6):
            names = rng.permutation(["Peru", "Chad", "Fiji", "Mali"])
            gold = rng.permutation(4) + 5
            rows = [f"{name},{count}" for name, count in zip(names, gold, strict=True)]
            (directory / f"{split}{index}.csv").write_text("\n".join(["Nation,Gold", *rows]))
            for word, row in [("most", gold.argmax()), ("least", gold.argmin())]:
                lines.append(f"who won the {word} gold?;{split}{index}.csv;{names[row]}")
        (directory / f"{split}.csv").write_text("\r\n".join(lines), "utf-8-sig")
    kwargs = {"data": "mine", "model": model}
    return {"env_id": "onefile_rl.tasks:WikiTables-v0", "env_kwargs": kwargs, "search_steps": 999}


def test_run_on_own_tables_answers_new_questions(settings, capsys):
    settings |= {"hidden_sizes": (32,), "batch_size": 12, "learning_rate": 0.01}
    assert train(mapo, total_updates=120, eval_episodes=99, **settings)["eval_accuracy"] == 1
    assert resume(mapo, eval_only=True, eval_split="test")["eval_accuracy"] == 1
    prediction = json.loads(Path("run/eval-predictions-test.jsonl").read_text().splitlines()[0])
    assert prediction["table"] == "test0.csv"
    assert prediction["answer"] == prediction["target"]

    shutil.rmtree("mine")  # --ask needs only the run
    Path("new.csv").write_text("Nation;Gold\nOman;1,5\nLaos;12\nTogo;3\n")
    resume(mapo, ask=("new.csv", "Who won the most gold?"))
    *_, program, answer = capsys.readouterr().out.splitlines()
    assert program.startswith("Program: ")
    assert "(argmax " in program
    assert answer == "Answer: Laos"
    with pytest.raises(mapo.RunError, match=r"there is no file old\.csv"):
        resume(mapo, ask=("old.csv", "who?"))


def test_ask_without_a_run_uses_the_shipped_policy(model, tmp_path):
    """The links between words and columns suffice here, even with untrained word vectors."""
    Path("medals.csv").write_text("Nation,Gold\nOman,1\nLaos,12\nTogo,3\n")

    def ask(model, question):
        args = mapo.Args(ask=("medals.csv", question), env_kwargs=json.dumps({"model": model}))
        return mapo.train(args)["answer"]

    wide_model = save_model(tmp_path, width=384)
    assert ask(wide_model, "which nation won the most gold?") == ["Laos"]
    assert ask(wide_model, "which nation won the least gold?") == ["Oman"]
    with pytest.raises(mapo.RunError, match="shipped policy does not fit"):
        ask(model, "which nation won the most gold?")


def test_predictions_are_independent_of_the_answers(settings):
    train(mapo, eval_episodes=99, total_updates=3, **settings)
    Path("mine/dev.csv").write_text(Path("mine/dev.csv").read_text().replace("csv;", "csv;not "))
    assert resume(mapo, eval_only=True)["eval_accuracy"] == 0
    before, after = (
        [json.loads(line)["program"] for line in path.read_text().splitlines()]
        for path in sorted(Path("run").glob("*predictions-dev.jsonl"))
    )
    assert before == after
    assert len(before) == 12


def test_resume_rejects_changed_training_tables(settings):
    train(mapo, total_updates=1, **settings)
    Path("mine/train0.csv").write_text("Nation,Gold\nPeru,1\nChad,2\n")
    with pytest.raises(mapo.RunError, match="training problems"):
        resume(mapo, total_updates=2)


def test_fingerprint_matches_stored_checkpoints(model):
    Path("train.csv").write_text("question;table;answer\nwho?;t.csv;1,5")
    Path("t.csv").write_text("a;b\nx;1,5")
    task = WikiTables(data=".", model=model)
    task.problems("train")
    content = b'[1, [["who?", "t.csv", ["1.5"]]], {"t.csv": [["a", "b"], ["x", "1.5"]]}]'
    assert task.fingerprint == hashlib.sha256(content).hexdigest()


def test_words_past_the_encoder_length_get_unit_vectors(model):
    Path("table.csv").write_text("Nation,Gold\nPeru,1\n")
    question = WikiTables(model=model).pose("table.csv", "abcdefghij " * 150)  # 1,500 pieces
    words, tokens, links = question.features()
    np.testing.assert_allclose(np.linalg.norm(words[:, :8], axis=1), np.ones(150), atol=0.01)
    # Stored policies depend on these widths.
    assert (words.shape[1], tokens.shape[1], links.shape[2]) == (8 + 105, 2 * 8 + 23, 5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dev.csv", "question,table\nwho,dev0.csv", "needs the columns question, table and answer"),
        ("dev.csv", "question,table,answer\nwho,lost.csv,a", r"there is no file mine/lost\.csv"),
        ("dev.csv", "question,table,answer\nwho,dev0.csv,", "lacks its question, table or answer"),
        ("dev0.csv", "Nation;Gold\nPeru;1,234", r"dev0\.csv: in column Gold, 1,234 may be"),
    ],
)
def test_invalid_data_directory_is_rejected(settings, name, text, message):
    Path("mine", name).write_text(text)
    Path("cache").mkdir()
    assert_rejected(mapo, message, **settings)


def test_release_is_downloaded_once(model):
    root = Path("release/WikiTableQuestions")
    (root / "data").mkdir(parents=True)
    (root / "csv").mkdir()
    questions = 'id\tutterance\tcontext\ttargetValue\nnt-0\t"who?\tcsv/1.csv\ta\\pb|c\n'
    (root / "data/pristine-unseen-tables.tsv").write_text(questions)
    (root / "csv/1.tsv").write_text("Name\na\\pb\nc\n")
    shutil.make_archive("served/complete", "zip", "release")
    Path("served/truncated.zip").write_bytes(Path("served/complete.zip").read_bytes()[:99])

    handler = partial(SimpleHTTPRequestHandler, directory="served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        for name in ("truncated.zip", "missing.zip"):
            with pytest.raises(ValueError, match="cannot download"):
                WikiTables(model=model, url=url + name).problems("test")
        assert not list(Path("cache/onefile-rl").iterdir())
        WikiTables(model=model, url=url + "complete.zip").problems("test")
        server.shutdown()
    for source in ({"url": url + "complete.zip"}, {"data": str(root)}):
        (question,) = WikiTables(model=model, **source).problems("test")
        assert question.answers == question.table.columns[0].cells == ["a|b", "c"]
