import json
from pathlib import Path

import pytest
from tiny import edit, save_weights, write_rows
from typer.main import get_command

from padwise.cli import app
from padwise.cli.configured import ConfiguredCommand


def configure(folder, *lines):
    Path(folder, "pyproject.toml").write_text("\n".join(["[tool.padwise]", *lines]))


def taken(command, *arguments):
    """The values that the command's function would get."""
    group = get_command(app)
    parent = group.make_context("padwise", [command])
    return group.commands[command].make_context(command, list(arguments), parent=parent).params


def test_flags_win_over_the_config(run, folder):
    edit(folder / "tokenizer_config.json", pad_token=None)
    configure(".", "strict = true", 'format = "json"')
    status, out, err = run("check", "model")
    assert (status, json.loads(out)["ok"], err) == (1, True, "padwise: from pyproject.toml: strict, format\n")
    status, out, err = run("check", "model", "--no-strict", "--format", "text")
    assert (status, out.startswith("model"), err) == (0, True, "")
    assert run("check", "model", "--no-config")[::2] == (0, "")


def test_a_commands_table_and_the_opposite_of_a_switch(run):
    configure(".", "max_length = 9", "no-template = true", "[tool.padwise.pack]", "max-length = 5")
    assert taken("check", "m")["max_length"] == 9
    assert taken("pack", "m", "d", "-o", "x")["max_length"] == 5
    assert (taken("check", "m")["no_template"], taken("check", "m", "--template")["no_template"]) == (True, False)


@pytest.mark.thorough
def test_every_option_of_every_command_can_stand_in_the_config(run):
    required = {"show": ["m"], "serve": ["m"], "check": ["m"], "fix": ["m"], "dry-run": ["x"], "train-tokenizer": ["d"]}
    commands = {name: each for name, each in get_command(app).commands.items() if isinstance(each, ConfiguredCommand)}
    assert len(commands) >= 11
    for name, command in commands.items():
        flags, lines = [], []
        choices = {"task": "query" if name == "embed" else "generate", "padding_side": "left", "aggregation": "max"}
        choices |= {"form": "json", "overflow": "split"}
        for option in (each for each in command.params if each.param_type_name == "option" and each.expose_value):
            value = choices.get(option.name, 1)
            if option.name != "ignore":
                flags += [option.opts[0]] if option.is_flag else [option.opts[0], str(value)]
                lines.append(f"{option.opts[0][2:]} = {json.dumps(option.is_flag or value)}")
        configure(".", f"[tool.padwise.{name}]", *lines)
        arguments = required.get(name, ["m", "d"])
        assert taken(name, *arguments, "--config", "pyproject.toml") == taken(name, *arguments, *flags, "--no-config")


def test_it_is_found_from_the_model_and_paths_start_from_it(run, folder, tmp_path, tmp_path_factory, monkeypatch):
    write_rows(tmp_path / "rows.jsonl", [{"text": "a"}] * 3)
    configure(tmp_path, 'data = ["*.jsonl"]', 'against = "model"', 'format = "json"', "batch-size = 2")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    configure(".", "batch-size = 3")
    _, out, err = run("check", folder)
    report = json.loads(out)
    assert (report["data"]["rows"], report["data"]["batch_size"], report["against"]["base"]) == (3, 3, str(folder))
    assert err.splitlines() == [
        f"padwise: from {tmp_path / 'pyproject.toml'}: data, against, format",
        "padwise: from pyproject.toml: batch-size",
    ]


def test_the_model_may_stand_in_it_and_a_hub_id_stays_one(run, folder, monkeypatch):
    configure(".", 'model = "model"', 'against = "owner/name"')
    (folder / "pyproject.toml").write_text("[tool.other")
    monkeypatch.chdir(folder)
    assert (taken("check")["model"], taken("check")["against"]) == (".", "owner/name")


def test_a_model_that_it_names_brings_its_own(run, folder):
    configure(".", 'model = "model"')
    configure(folder, "batch-size = 3")
    assert taken("check")["batch_size"] == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("strikt = true", "no setting 'strikt'. Did you mean strict?"),
        ("[tool.padwise.chek]", "Did you mean check?"),
        ("[tool.padwise.fix]\nstrict = true", "[tool.padwise.fix] has no setting 'strict'"),
        ('strict = "no"', "strict takes true or false"),
        ('format = "sarf"', "Did you mean sarif?"),
        ("max-length = 0", "max-length: "),
        ("max-length = [1]", "max-length takes one"),
        ('ignore = "pad-is-eos"', "ignore takes a list"),
        ('per-file-ignores = {"a" = ["pad-is-eso"]}', "Did you mean pad-is-eos?"),
        ('per-file-ignores = ["a"]', "takes a table"),
        ("strict = ", "cannot be read"),
    ],
)
def test_a_mistake_in_it_gets_one_line(line, message, run):
    configure(".", line)
    status, out, err = run("check", "model")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("pyproject.toml: ")
    assert message in err


@pytest.mark.thorough
@pytest.mark.parametrize("start", [".", "model"])
@pytest.mark.parametrize(
    "line",
    [
        "trust-remote-code = true",
        'ray = "local"',
        'server = "http://127.0.0.1:1"',
        'output = "report.txt"',
        "overwrite = true",
        'data = ["file:///absent"]',
        'data = ["../*.jsonl"]',
        'chat-template = "../private.jsonl"',
    ],
)
def test_a_config_that_was_only_found_has_no_powers(line, start, run, tmp_path, monkeypatch):
    (tmp_path / "private.jsonl").touch()
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    configure(folder, line)
    monkeypatch.chdir(start)
    status, _, err = run("check", folder)
    assert status == 2
    assert "may have come with a model" in err
    assert taken("check", str(folder), "--config", str(folder / "pyproject.toml")) != taken(
        "check", str(folder), "--no-config"
    )


def test_a_projects_config_may_name_a_report_in_its_own_folder(run, folder, tmp_path):
    configure(tmp_path, 'output = "report.json"', 'format = "json"', "overwrite = true")
    assert [run("check", folder)[0] for _ in range(2)] == [0, 0]
    assert json.loads((tmp_path / "report.json").read_text())["ok"]
    configure(tmp_path, 'output = "../report.json"')
    assert run("check", folder)[0] == 2


def test_a_path_in_it_is_never_a_flag(run):
    configure(".", 'data = ["--trust-remote-code"]')
    assert not taken("check", "m")["trust_remote_code"]


@pytest.mark.slow
def test_run_in_the_config_gets_torch(padwise, folder, tmp_path):
    save_weights(folder)
    configure(tmp_path, "run = true", 'ignore = ["pad-is-eos"]')  # reading that imports the rules
    assert json.loads(padwise("check", "model", "--format", "json", A_NEW_PROCESS="1")[1])["probe"]["right"]["ok"]
