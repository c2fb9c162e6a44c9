"""A real API server takes the training chart, and its last container removes a finished job."""

from pathlib import Path

import pytest
import yaml

from kube_api import EXAMPLES, TRAINING_CHART

ALL_OPTIONS = yaml.safe_load((Path(__file__).parent / "data/all-training-options.yaml").read_text())
# Its Job runs as root, which the `restricted` level would warn of.
NO_CHOWN = {"checkpoint": {"chown": False}}


def apply(namespace, values, *flags, release="run"):
    """Creates what the chart renders, with no unknown field or warning. Returns the workload."""
    rendered = namespace.helm("template", values, *flags, release=release, chart=TRAINING_CHART)
    manifests = namespace.folder / "manifests.yaml"
    manifests.write_text(rendered.stdout)
    namespace.kubectl("create", "--validate=strict", "--warnings-as-errors", "-f", manifests)
    (workload,) = [o for o in yaml.safe_load_all(rendered.stdout) if o["apiVersion"] == "apps/v1"]
    status, text = namespace.admit_pod(workload["spec"]["template"])
    assert status == 201, text
    return workload


@pytest.mark.parametrize("file", sorted(EXAMPLES.iterdir()), ids=lambda file: file.stem)
def test_example_is_accepted_as_restricted_with_no_wrapper(namespace, file):
    workload = apply(namespace, NO_CHOWN, "-f", file, release="1." + "x" * 51)
    assert len(workload["metadata"]["name"]) <= 52  # Or a StatefulSet could make no pod.
    (worker,) = workload["spec"]["template"]["spec"]["initContainers"]
    assert worker["command"][0] in ("gradcoord-worker", "torchrun")
    assert "account" not in [mount["name"] for mount in worker["volumeMounts"]]


def test_all_options_are_accepted(namespace):
    assert ALL_OPTIONS.keys() == yaml.safe_load((TRAINING_CHART / "values.yaml").read_text()).keys()
    (worker,) = apply(namespace, ALL_OPTIONS)["spec"]["template"]["spec"]["initContainers"]
    assert worker["resources"]["limits"] == {"memory": "900Gi", "vendor.example/gpu": 8}
    assert worker["command"][3:] == [
        *("--nnodes=2:16", "--nproc-per-node=8", "--max-restarts=1000000"),
        *ALL_OPTIONS["command"],
    ]
    address = "gradcoord-shared.platform.svc:9000,gradcoord-shared-ip.platform.svc:9000"
    assert {"name": "GRADCOORD_ADDRESS", "value": address} in worker["env"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"command": []}, "set command"),
        ({"command": "train.py --steps 1"}, "/command"),
        ({"command": [""]}, "/command/0"),
        ({"torchrun": {"maxRestarts": None}}, "maxRestarts"),
        ({"checkpoint": {"size": 0}}, "/checkpoint/size"),
        ({"volumeMounts": [{"name": "a", "mountPath": "/a", "readonly": True}]}, "readonly"),
        ({"kind": "Job"}, "/kind"),
        ({"replicas": 2}, "replicas"),
        ({"workers": -1}, "/workers"),
        ({"gpus": 0.5}, "/gpus"),
        ({"checkpoint": {"size": "1GB"}}, "/checkpoint/size"),
        ({"keepFinishedPods": 300}, "/keepFinishedPods"),
        ({"env": [{"name": "A", "value": 1}]}, "/env/0/value"),
        ({"coordinator": {"tls": False, "trustBundle": "roots"}}, "/coordinator/trustBundle"),
        ({"podSecurityContext": {"runAsUser": 0}}, "/podSecurityContext/runAsUser"),
        ({"kind": "torchrun", "torchrun": {"maxNodes": 1}}, "torchrun.maxNodes is below"),
        ({"nodeSelector": {"gpu": "H100!"}}, "nodeSelector"),
        ({"env": [{"name": "A", "value": "b", "valueFrom": {}}]}, "env"),
    ],
)
def test_bad_values_are_refused(namespace, values, words):
    values = {"command": ["train"]} | values
    helm = namespace.helm("template", values, chart=TRAINING_CHART, check=False)
    assert helm.returncode == 1 and words in helm.stderr, helm


@pytest.mark.parametrize("kind", ["elastic", "fixed"])
def test_workload_is_scaled_to_zero_when_no_pod_on_a_node_trains(
    cluster, namespace, processes, bin_dir, kind
):
    workload = apply(
        namespace, NO_CHOWN | {"kind": kind, "command": ["a"], "keepFinishedPods": "0s"}
    )
    path = f"{workload['kind'].lower()}s/{workload['metadata']['name']}"
    template = workload["spec"]["template"]
    for name, labels, node in (
        ("training", template["metadata"]["labels"], "node"),
        ("without-a-node", template["metadata"]["labels"], None),
        ("of-another-job", {}, "node"),
    ):
        metadata, spec = {"name": name, "labels": labels}, template["spec"] | {"nodeName": node}
        namespace.create("pods", name, metadata=metadata, spec=spec)
    token = namespace.token("run")
    namespace.wait_for_access(token, "pods")

    program, *arguments = template["spec"]["containers"][0]["command"]
    credentials = f"--kubernetes-credentials={namespace.credentials(token)}"
    last = processes.start(bin_dir / program, *arguments, credentials, env=cluster.env)
    last.wait_for_output('waiting for the pod "training"')
    assert namespace.get(path)["spec"]["replicas"] == 2
    namespace.patch("pods/training/status", status={"phase": "Running"})
    assert last.wait() == 0, last
    assert namespace.get(path)["spec"]["replicas"] == 0


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        ("job/a", "neither deployment/NAME nor statefulset/NAME"),
        ("deployment/../a", "the workload's name"),
        ("deployment/absent", '"absent" not found'),
    ],
)
def test_workload_that_cannot_be_scaled_is_named(
    cluster, namespace, processes, bin_dir, workload, words
):
    credentials = f"--kubernetes-credentials={namespace.credentials(cluster.admin_token)}"
    command = (bin_dir / "gradcoord", "scale-to-zero", "--workload", workload, credentials)
    refused = processes.run(*command, env=cluster.env)
    assert refused.returncode == 1 and words in refused.stderr, refused
