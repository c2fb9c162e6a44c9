"""Drives store_puppet.cc."""

import json
import subprocess

import pytest

from kube_api import encode


class Store:
    def __init__(self, process):
        self._pipes = process.popen
        self.opening = json.loads(self._pipes.stdout.readline())

    def attempt(self, verb, **fields):
        fields |= {key: encode(fields[key]) for key in ("job", "record") if key in fields}
        self._pipes.stdin.write(json.dumps({"verb": verb} | fields).encode() + b"\n")
        self._pipes.stdin.flush()
        return json.loads(self._pipes.stdout.readline())

    def call(self, verb, **fields):
        outcome = self.attempt(verb, **fields)
        assert outcome["code"] == "OK", outcome
        return outcome.get("value")

    def refusal(self, code, verb, **fields):
        """The message of a call that must fail with `code`."""
        outcome = self.attempt(verb, **fields)
        assert outcome["code"] == code, outcome
        return outcome["message"]


@pytest.fixture(name="open_store")
def open_store_fixture(processes, helper_bin_dir, cluster, namespace):
    """By default a store is the administrator's, in the test's namespace."""

    def open_store(name="store", space="", credentials=None, env=None, **options):
        process = processes.start(
            helper_bin_dir / "store_puppet",
            name,
            space,
            credentials or namespace.credentials(cluster.admin_token),
            env=cluster.env | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **options,
        )
        return Store(process)

    return open_store
