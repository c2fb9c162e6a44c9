"""`gradcoord serve`, and the command line that all commands share."""

import json
import re
import signal
import socket

import pytest

from puppets import same_value

pytest_plugins = ["puppet_fixtures"]


@pytest.fixture
def gradcoord(processes, bin_dir):
    return lambda *words, **options: processes.run(bin_dir / "gradcoord", *words, **options)


def only_line(process):
    assert process.stdout == "", process
    assert process.stderr.count("\n") == 1, process
    return process.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_listens_on_the_printed_address_and_stops_cleanly_on_a_signal(serve, number):
    server = serve("--log-level", "off")
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port))):
        server.send_signal(number)
        assert server.wait() == 0
    assert server.stderr == ""


def test_serve_restarts_at_once_on_the_port_that_it_left(serve, gradcoord):
    first = serve()
    assert gradcoord("status", "--address", first.address).returncode == 0
    first.send_signal(signal.SIGTERM)
    first.wait()
    assert serve(listen=first.address).address == first.address


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2"])
def test_serve_on_another_loopback_name_does_not_warn(serve, host):
    assert "authentication" not in serve(listen=f"{host}:0").stderr


@pytest.mark.parametrize(
    "words",
    [
        ["serve", "--listen", "0.0.0.0:0"],
        ["serve", "--listen", "127.0.0.1:0", "--http", "0.0.0.0:0"],
        ["run", "-n", "1", "--listen", "0.0.0.0:0", "--", "true"],
    ],
)
def test_listening_beyond_loopback_with_no_authentication_needs_a_flag(gradcoord, words):
    process = gradcoord(*words)
    assert process.returncode == 1
    assert "0.0.0.0:0 is not a loopback address" in only_line(process)
    assert "--allow-unauthenticated" in process.stderr


def test_plaintext_tokens_that_were_allowed_give_no_warning(processes, bin_dir, unshare, tmp_path):
    (tmp_path / "tokens").write_text("a-token-that-is-long-enough\n")
    server = processes.start(
        *(*unshare("--net"), bin_dir / "gradcoord", "serve", "--token-file", tmp_path / "tokens"),
        *("--listen", "0.0.0.0:7411", "--http", "0.0.0.0:7412", "--allow-plaintext-token"),
    )
    server.wait_for_output("listening on 0.0.0.0:7411\nhttp on 0.0.0.0:7412\n")
    assert server.stderr == ""


def test_json_log_is_an_object_a_line_and_holds_no_token(start_cluster, tmp_path):
    (tmp_path / "tokens").write_text("the-right-secret-token\n")
    cluster = start_cluster(log_format="json", token_file=tmp_path / "tokens")
    name = 'é"}\n{"level":"forged'
    same_value([cluster.claim(name, 0, 1, token="the-right-secret-token").receive()])
    refused = cluster.claim(name, 0, 1, token="the-wrong-secret-token").receive()
    assert refused.error.kind == "AuthError"
    cluster.coordinator.wait_for_output("its token is wrong.*\n")

    lines = [json.loads(line) for line in cluster.coordinator.stderr.splitlines()]
    assert {tuple(line) for line in lines} == {("time", "level", "message")}
    assert {line["level"] for line in lines} == {"info", "warning"}
    assert any("é" in line["message"] and "forged" in line["message"] for line in lines)
    assert "secret" not in cluster.coordinator.stderr


def test_failure_to_start_is_in_the_format_of_the_log(gradcoord, state_dir):
    process = gradcoord(
        *("serve", "--listen", "127.0.0.1:0", "--log-format", "json"),
        *("--state-dir", state_dir, "--advertise", "0.0.0.0:1"),
    )
    line = json.loads(only_line(process))
    assert (process.returncode, line["level"]) == (1, "error")
    assert line["message"].startswith("cannot advertise 0.0.0.0:1: give a name")


def test_serve_on_a_port_in_use_says_so_and_leaves_the_holder_alone(serve, gradcoord):
    holder = serve()
    second = gradcoord("serve", "--listen", holder.address)
    assert second.returncode == 1
    assert holder.address in only_line(second)
    assert "in use" in second.stderr
    assert gradcoord("status", "--address", holder.address).returncode == 0


def test_serve_takes_every_timer_and_limit(serve, gradcoord):
    server = serve(
        *("--grace", "0", "--silence-timeout", "1.5s", "--stall-warning", " 2 m "),
        *("--stall-timeout=1h30m", "--settle", "250ms", "--max-jobs", "3", "--max-ranks", "9"),
        *("--max-job-bytes", "512MiB", "--max-bytes", "1.5GB", "--log-level", "WARN"),
        *("--gather", "0", "--abandon-timeout", "1h", "--log-format", " JSON"),
    )
    assert gradcoord("status", "--address", server.address).returncode == 0


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--listen", "7411"),
        ("--listen", "127.0.0.1"),
        ("--listen", "127.0.0.1:65536"),
        ("--listen", "127.0.0.1:http"),
        ("--listen", "http://127.0.0.1:0"),
        ("--grace", "500"),
        ("--grace", "-1s"),
        ("--silence-timeout", "0"),
        ("--stall-timeout", "inf"),
        ("--stall-warning", "99999999999999999999h"),
        ("--settle", "soon"),
        ("--max-jobs", "0"),
        ("--threads", "0"),
        ("--threads", "65"),
        ("--max-ranks", "1e3"),
        ("--max-job-bytes", "512"),
        ("--max-bytes", "2 bushels"),
        ("--log-level", "loud"),
        ("--log-format", "xml"),
        ("--http", "8080"),
        ("--advertise", "node-a"),
        ("--lease-duration", "99ms"),
        ("--abandon-timeout", "0"),
        ("--state-dir", " "),
    ],
)
def test_serve_with_a_bad_value_names_the_flag_and_quotes_it(gradcoord, flag, value):
    process = gradcoord("serve", "--listen", "127.0.0.1:0", f"{flag}={value}")
    assert process.returncode == 2
    assert f'{flag} is "{value}"; it must be ' in only_line(process)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no command given"),
        (["sevre"], 'unknown command "sevre"'),
        (["--verbose"], 'unknown option "--verbose"'),
        (["serve", "--listen", "127.0.0.1:0", "--port", "1"], 'unknown option "--port"'),
        (["serve", "--listen", "127.0.0.1:0", "now\x1b"], 'unexpected argument "now\\x1b"'),
        (["serve", "--listen", "127.0.0.1:0", "--", "x"], 'unexpected argument "x"'),
        (["serve", "--listen"], "--listen"),
        (["serve", "--token-file", ""], '--token-file is ""'),
        (["serve", "--state-dir", "a", "--kubernetes-store", "b"], "--state-dir excludes"),
        (["serve", "--kubernetes-namespace", "a"], "requires --kubernetes-store"),
        (["serve", "--advertise", "a:1"], "--advertise needs --state-dir or --kubernetes-store"),
        (["serve", "--lease-duration", "1s"], "--lease-duration needs --state-dir"),
        (["serve", "--http-name", "a"], "--http-name requires --http"),
        (["serve", "--http", "127.0.0.1:0", "--http-name", "a:80"], "name, with no port"),
        (["serve", "--tls-cert", "a"], "--tls-cert requires --tls-key"),
        (["serve", "--tls-client-ca", "a"], "--tls-client-ca requires --tls-cert"),
        (["run", "-n", "2", "--max-failures", "2", "--", "true"], "must be less than -n"),
        (["status", "--address", "127.0.0.1:1,nonsense"], "with commas between them"),
    ],
)
def test_a_bad_command_line_gets_one_line_that_points_to_the_help(gradcoord, words, message):
    process = gradcoord(*words)
    assert process.returncode == 2
    assert message in only_line(process)
    assert "--help" in process.stderr


@pytest.mark.parametrize(
    ("command", "parts"),
    [
        ([], ["serve", "run", "status"]),
        (["serve"], ["127.0.0.1:7411", "--grace", "500ms", "--max-job-bytes", "512MiB"]),
        (["run"], ["-n", "COMMAND", "--kill-after", "--silence-timeout", "GRADCOORD_RANK"]),
        (["status"], ["--address", "--json", "GRADCOORD_ADDRESS"]),
    ],
)
def test_every_command_has_help_and_a_version(gradcoord, command, parts):
    helped = gradcoord(*command, "--help")
    assert helped.returncode == 0
    assert [part for part in parts if part not in helped.stdout] == []
    version = gradcoord(*command, "--version")
    assert version.returncode == 0
    assert re.fullmatch(r"gradcoord \d+\.\d+\.\d+\n", version.stdout)
