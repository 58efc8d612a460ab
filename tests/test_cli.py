import os
import pty
import re
import subprocess
import sys

import pytest
import tiny
from click.testing import CliRunner
from support import INFERRY

import inferry
from inferry.cli import app

OPTIONS = {"max_tokens": 20, "seed": 5}
FLAGS = ["--max-tokens", "20", "--seed", "5", "--precision", "fp32"]


def run(*arguments, **options):
    return subprocess.run([*INFERRY, "run", *arguments], capture_output=True, **options)


def test_run_chats_unless_told_not_to(llama, generator):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    for flags, expected in (
        ([], generator.chat(messages[1:], **OPTIONS)),
        (["--system", "Be brief"], generator.chat(messages, **OPTIONS)),
        (["--raw"], generator.generate("Hi", **OPTIONS)),
    ):
        assert run(llama, "Hi", *FLAGS, *flags).stdout.decode() == expected.text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_reads_a_saved_prompt(llama, generator, encoding):
    result = run(llama, "-", "--raw", *FLAGS, input="café\r\n船\r\n".encode(encoding))
    assert result.stdout.decode() == generator.generate("café\n船", **OPTIONS).text + "\n"


def test_a_tilde_that_names_no_user_is_part_of_a_name(llama, generator, tmp_path):
    (tmp_path / "~copy").symlink_to(llama)
    result = run("~copy", "Hi", "--raw", *FLAGS, cwd=tmp_path)
    assert result.stdout.decode() == generator.generate("Hi", **OPTIONS).text + "\n"
    assert b"There is no folder '~other'" in run("~other", "Hi", cwd=tmp_path).stderr


def test_run_streams_and_stops_when_its_reader_does(tmp_path):
    model = tiny.model(max_position_embeddings=200_000)
    model.lm_head.weight.data[0] = 0  # the end token is never the likeliest
    command = [*INFERRY, "run", tiny.save(model, tmp_path), "Hi", "--top-k", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(50)) == 50
        assert process.poll() is None
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_models_words_do_not_command_the_terminal(llama, generator):
    wild = {"max_tokens": 200, "temperature": 5}
    seed = next(i for i in range(99) if "\x1b" in generator.generate("Hi", seed=i, **wild).text)
    screen, terminal = pty.openpty()
    flags = ["--raw", "--max-tokens", "200", "--temperature", "5", "--precision", "fp32"]
    subprocess.run([*INFERRY, "run", llama, "Hi", *flags, "--seed", str(seed)], stdout=terminal)
    shown = os.read(screen, 9999)
    assert shown
    assert b"\x1b" not in shown


def test_an_error_is_one_line(llama):
    result = run(llama, "Hi", "--top-p", "2")
    assert result.returncode == 1
    assert result.stderr == b"Error: top_p must be a number from 0 to 1, not 2.0.\n"


def test_serves_help_has_headings_variables_and_defaults_in_80_columns():
    text = CliRunner().invoke(app, ["serve", "--help"], terminal_width=80).stdout
    sections = dict(re.findall(r"^(\S.*):\n((?: .*\n)+)", text, re.MULTILINE))
    assert "[env var: INFERRY_HOST; default: 127.0.0.1]" in sections["Options"]
    assert "--api-key" in sections["Access"]
    assert "--replicas" in sections["On a Ray cluster"]
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, None),
        (["--allow-grpc=true"], {}, True),
        (["--allow-grpc", "OFF"], {}, False),
        ([], {"INFERRY_ALLOW_GRPC": "0"}, False),
        (["--allow-grpc=1"], {"INFERRY_ALLOW_GRPC": "0"}, True),
    ],
)
def test_a_switch_takes_tritons_spellings(flags, variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert app.commands["serve"].make_context("serve", flags).params["allow_grpc"] is expected


def test_an_empty_switch_is_a_usage_error():
    result = CliRunner().invoke(app, ["serve", "--strict-readiness="])
    assert result.exit_code == 2
    assert "Write true or false" in result.stderr


def test_ctrl_c_ends_a_command_quietly_with_status_130(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("inferry.tools.doctor.machine", interrupt)
    result = CliRunner().invoke(app, ["doctor"])
    assert (result.exit_code, result.output) == (130, "")


def test_the_package_imports_nothing_heavy_and_has_what_it_lists():
    code = "import inferry, sys; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(inferry, name).__name__ == name for name in inferry.__all__)
