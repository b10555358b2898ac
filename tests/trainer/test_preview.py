import json
from pathlib import Path

from support.builders import build_tokenizer, generate_sentences


def test_preview_highlights_sentinels_and_escapes_text(pretrain, monkeypatch):
    build_tokenizer("byte-level").save_pretrained("tokenizer")
    Path("text.txt").write_text("\n".join(f"[red]\x1b[2J {text}" for text in generate_sentences(0)))
    command = [
        "preview",
        "uw",
        "--corpus=text.txt",
        "--tokenizer=tokenizer",
        "--objective=t5",
        "--mask-rate=0.4",
    ]
    uncolored_output = pretrain(*command).stdout
    assert uncolored_output.count("Targets <extra_id_0>") == 3
    assert "⟦<extra_id_0>⟧" in uncolored_output
    assert "\x1b" not in uncolored_output

    examples = [json.loads(line) for line in pretrain(*command, "--examples=2", "--json").stdout.splitlines()]
    assert [example["inputs"][example["marked"][0]] for example in examples] == ["<extra_id_0>"] * 2
    assert list(examples[0]["targets"][0]) == ["token", "weight", "place"]
    assert max(target["weight"] for example in examples for target in example["targets"]) > 1

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;30;43m<extra_id_0>" in pretrain(*command).stdout
    assert not Path("runs").exists()
