import json

import pytest
from click.testing import CliRunner

from shardpipe.cli import main
from tests.prompts.tiny_lm import PAIRS, model_folder, tokenizer, unsplit  # noqa: F401


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder that holds data.jsonl."""
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps({"text": text, "target": target}) + "\n" for text, target in PAIRS]
    (tmp_path / "data.jsonl").write_text("".join(lines))

    def run(*words, exit_code=0):
        result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run
