"""The Kubernetes store keeps the contract of store.h."""

import base64
import os
import resource
import time

import pytest

from kube_api import encode
from processes import wait_for
from stores import open_store_fixture  # noqa: F401

LEASE = {
    "store": 2**64 - 1,
    "term": 2**40,
    "holder": "node-a 17",
    "address": "[fd00::1]:7411",
    "duration_us": 1_500_001,
}


def test_lease_reads_back_exactly_and_shows_its_holder(open_store, namespace):
    store = open_store()
    assert store.call("read_lease")["version"] == ""
    version = store.call("swap_lease", **LEASE)
    assert store.call("read_lease").items() > (LEASE | {"version": version}).items()
    spec = namespace.get("leases/store")["spec"]
    assert (spec["holderIdentity"], spec["leaseDurationSeconds"]) == ("node-a 17", 2)

    released = LEASE | {"holder": "", "address": ""}
    version = store.call("swap_lease", **released, version=version)
    assert store.call("read_lease").items() > (released | {"version": version}).items()


def test_lease_has_an_age_that_is_never_too_high(open_store):
    store = open_store()
    version = ""
    for _ in range(2):
        written = time.monotonic()
        version = store.call("swap_lease", **LEASE, version=version)
        age_us = wait_for(lambda: store.call("read_lease")["age_us"], "an age")
        assert age_us / 1e6 <= time.monotonic() - written


@pytest.mark.parametrize(
    ("verb", "fields", "kind"),
    [("swap_lease", LEASE, "leases"), ("swap_job", {"job": "a", "record": "r"}, "configmaps")],
)
def test_write_needs_the_current_version(open_store, namespace, verb, fields, kind):
    first, second = open_store(), open_store()
    versions = [first.call(verb, **fields)]
    second.refusal("ABORTED", verb, **fields)
    for _ in range(2):  # The same content still gets a new version.
        versions.append(first.call(verb, **fields, version=versions[-1]))
    assert len(set(versions)) == 3
    second.refusal("ABORTED", verb, **fields, version=versions[1])

    namespace.delete(kind)
    first.refusal("ABORTED", verb, **fields, version=versions[-1])
    assert namespace.get(kind)["items"] == []


def test_removal_needs_the_current_version(open_store, namespace):
    store = open_store()
    old = store.call("swap_job", job="a", record="1")
    new = store.call("swap_job", job="a", record="2", version=old)
    for version in (old, ""):
        store.refusal("ABORTED", "remove_job", job="a", version=version)
    assert store.call("read_job", job="a")["record"] == encode("2")

    store.call("remove_job", job="a", version=new)
    assert namespace.records() == []
    assert store.call("read_job", job="a")["version"] == ""
    store.refusal("ABORTED", "remove_job", job="a", version=new)
    store.call("remove_job", job="a", version="")


def test_any_name_and_record_are_listed_over_several_pages(open_store, namespace):
    names = [b"run", b"RUN", b"../a?b=c#d", '勾配 "é"'.encode(), b"\xff\n", b"x" * 256, b"-"]
    names += [b"job%d" % i for i in range(63)]
    records = {name: os.urandom(i) for i, name in enumerate(names)}
    store = open_store()
    for name, record in records.items():
        store.call("swap_job", job=name, record=record, term=7)
    open_store("other").call("swap_job", job="run", record="of another store")
    namespace.create("configmaps", "unrelated")

    pages = [store.call("list_jobs")]
    while pages[-1]["next"]:
        pages.append(store.call("list_jobs", position=pages[-1]["next"]))
    listed = [job for page in pages for job in page["jobs"]]
    assert len(listed) == len(names)
    assert {base64.b64decode(j["job"]): base64.b64decode(j["record"]) for j in listed} == records
    assert {job["term"] for job in listed} == {7}
    assert store.call("read_job", job=names[2]) in listed


def test_largest_record_fits_and_one_more_byte_is_refused(open_store):
    store = open_store()
    record = os.urandom(2**20 - len("big"))
    version = store.call("swap_job", job="big", record=record)
    message = store.refusal(
        "RESOURCE_EXHAUSTED", "swap_job", job="big", record=record + b"!", version=version
    )
    assert 'job "big" has 1048577 bytes, and a ConfigMap holds 1048576' in message
    assert store.call("read_job", job="big")["record"] == encode(record)


def annotated(key, value):
    return {"metadata": {"annotations": {f"gradcoord/{key}": value}}}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (annotated("format", "2"), "has format 2, and this release reads 1"),
        (annotated("format", None), "was not written by gradcoord"),
        (annotated("term", "-1"), 'gradcoord/term is "-1"'),
        ({"binaryData": {"job": encode("b")}}, "its name is not that of the job"),
        ({"binaryData": {"record": None}}, "holds no record"),
    ],
)
def test_unusable_record_is_named_and_set_aside(open_store, namespace, damage, words):
    store = open_store()
    store.call("swap_job", job="a", record="r")
    name = namespace.records()[0]["metadata"]["name"]
    damaged = namespace.patch(f"configmaps/{name}", **damage)
    store.call("swap_job", job="sound", record="r")
    message = store.refusal("DATA_LOSS", "read_job", job="a")
    assert f'ConfigMap "{namespace.name}/{name}"' in message and words in message
    page = store.call("list_jobs")
    assert [job["job"] for job in page["jobs"]] == [encode("sound")]
    assert page["damaged"] == [{"key": name, "problem": message}]
    assert namespace.get(f"configmaps/{name}") == damaged

    place = store.call("set_aside", key=name)
    (kept,) = namespace.get("configmaps?labelSelector=gradcoord/damaged=store")["items"]
    assert kept["metadata"]["name"] in place and kept["binaryData"] == damaged["binaryData"]
    assert kept["metadata"]["annotations"] == damaged["metadata"]["annotations"]
    assert store.call("list_jobs")["damaged"] == []
    store.call("swap_job", job="a", record="new")
    store.refusal("ABORTED", "set_aside", key=name)


def test_lease_of_another_program_is_refused(open_store, namespace):
    namespace.create("leases", "store", spec={"holderIdentity": "somebody"})
    assert "was not written by gradcoord" in open_store().refusal("DATA_LOSS", "read_lease")


def test_store_of_the_first_format_opens(open_store, namespace):
    def stored(name, **annotations):
        annotations |= {"format": "1", "term": "3"}
        return {
            "name": name,
            "labels": {"gradcoord/store": "store"},
            "annotations": {f"gradcoord/{k.replace('_', '-')}": v for k, v in annotations.items()},
        }

    metadata = stored("store", store_id="9", address="a:1", duration_us="5000000")
    namespace.create("leases", "", metadata=metadata, spec={"holderIdentity": "h"})
    data = {"job": encode("a"), "record": encode("r")}
    metadata = stored("store-job-ca978112ca1bbdcafac231b39a23dc4d")
    namespace.create("configmaps", "", metadata=metadata, binaryData=data)

    store = open_store()
    lease = {"store": 9, "term": 3, "holder": "h", "address": "a:1", "duration_us": 5_000_000}
    assert store.call("read_lease").items() > lease.items()
    assert store.call("read_job", job="a").items() > (data | {"term": 3}).items()


def test_store_connects_when_many_ranks_hold_the_low_descriptors(open_store):
    """A build of cpp-httplib that uses select() would not."""

    def fill():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for number in range(3, 1100):
            if not os.path.exists(f"/proc/self/fd/{number}"):
                os.dup2(2, number)

    assert open_store(prepare=fill, close_fds=False).call("swap_lease", **LEASE)
