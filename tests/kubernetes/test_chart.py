"""A real API server takes the chart, and Helm installs, upgrades and removes it."""

import json
import re
from pathlib import Path

import pytest
import yaml

from kube_api import CHART, Namespace, encode
from monitoring_kinds import DEFINITIONS
from processes import wait_for
from stores import open_store_fixture  # noqa: F401

ALL_OPTIONS = yaml.safe_load((Path(__file__).parent / "data" / "all-options.yaml").read_text())
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
DEFAULT_KINDS = {
    *("Deployment", "Service", "Secret", "PodDisruptionBudget", "NetworkPolicy"),
    *("ServiceAccount", "Role", "RoleBinding", "Pod"),
    *("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"),
}


@pytest.fixture(scope="module", autouse=True)
def monitoring_kinds(cluster):
    for definition in DEFINITIONS:
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    def are_served():
        text = cluster.request("GET", "/apis/monitoring.coreos.com/v1")[1]
        return '"podmonitors"' in text and '"prometheusrules"' in text

    wait_for(are_served, "the monitoring kinds")


def apply(namespace, values, release="gradcoord"):
    """Creates what the chart renders, with no unknown field or warning. Returns it by kind."""
    manifests = namespace.folder / "manifests.yaml"
    manifests.write_text(namespace.helm("template", values, release=release).stdout)
    namespace.kubectl("create", "--validate=strict", "--warnings-as-errors", "-f", manifests)
    objects = {o["kind"]: o for o in yaml.safe_load_all(manifests.read_text()) if o}

    template = objects["Deployment"]["spec"]["template"]
    status, text = namespace.admit_pod(template)
    assert status == 201, text
    selectors = [
        objects["Service"]["spec"]["selector"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
    ]
    if "PodMonitor" in objects:
        selectors.append(objects["PodMonitor"]["spec"]["selector"]["matchLabels"])
    for selector in selectors:
        assert selector and selector.items() <= template["metadata"]["labels"].items()
        assert not selector.items() <= objects["Pod"]["metadata"]["labels"].items()
    return objects


def test_default_values_are_accepted_as_restricted(namespace):
    objects = apply(namespace, {})
    assert objects.keys() == DEFAULT_KINDS
    assert namespace.get("services/gradcoord")["spec"]["clusterIP"] == "None"

    template = objects["Deployment"]["spec"]["template"]
    security = template["spec"]["containers"][0].pop("securityContext")
    assert security["readOnlyRootFilesystem"]
    assert "violates PodSecurity" in namespace.admit_pod(template)[1]  # So the level is enforced.


def test_all_options_are_accepted_under_an_awkward_release_name(namespace):
    assert ALL_OPTIONS.keys() == DEFAULTS.keys()
    objects = apply(namespace, ALL_OPTIONS, release="1." + "x" * 51)
    absent = {"Secret", "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"}
    assert objects.keys() == DEFAULT_KINDS - absent | {"PodMonitor", "PrometheusRule", "ConfigMap"}
    container = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]
    assert "--allow-plaintext-token" not in container["args"]
    assert container["image"] == "registry.example/gradcoord:20260101"
    # An empty list of peers must close its port, not open it to all.
    ingress = objects["NetworkPolicy"]["spec"]["ingress"]
    assert [rule["ports"] for rule in ingress] == [[{"port": 9000}], [{"port": 4191}]]
    egress = objects["NetworkPolicy"]["spec"]["egress"]
    assert [rule["ports"][0]["port"] for rule in egress] == [6443, 53, 15012, 8080]
    # Nothing trusts the serving Secret's own ca.crt.
    bundle = {"configMap": {"name": "roots", "key": "roots.pem"}}
    assert objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["tlsConfig"]["ca"] == bundle
    assert "--tls-client-ca=/etc/gradcoord/trust/ca.crt" in container["args"]

    files = CHART / "files"
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((files / "alerts.yaml").read_text())
    assert objects["ConfigMap"]["data"]["gradcoord.json"] == (files / "dashboard.json").read_text()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"image": {"repository": "registry.example/gradcoord:1"}}, "/image/repository"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"leaseDuration": "0s"}, "/leaseDuration"),
        ({"ports": {"http": 7411}}, "ports.grpc and ports.http must differ"),
        ({"auth": {"key": "other"}}, "/auth/key"),
        ({"tls": {"enabled": "no"}}, "/tls/enabled"),
        ({"tls": {"requireClientCertificates": True}}, "/tls/existingSecret"),
        ({"tls": {"trustBundle": "roots"}}, "/tls/existingSecret"),
        ({"networkPolicy": {"istio": True}}, "/networkPolicy/istio"),
        ({"networkPolicy": {"apiServerCidrs": ["192.0.2.1"]}}, "/networkPolicy/apiServerCidrs/0"),
        (
            {"networkPolicy": {"grpcFrom": [{"namespaceSelector": {"team": "a"}}]}},
            "/networkPolicy/grpcFrom/0/namespaceSelector",
        ),
        (
            {"networkPolicy": {"extraIngress": [{"ports": [{"prot": 4191}]}]}},
            "/networkPolicy/extraIngress/0/ports/0",
        ),
        ({"replicas": None}, "replicas"),
        ({"podSecurityContext": {"runAsUsr": 1}}, "runAsUsr"),
        ({"resources": {"limits": {"memory": "3GB"}}}, "/resources/limits/memory"),
        ({"podLabels": {"team": "a b"}}, "podLabels"),
        ({"networkPolicy": {"apiServerCidrs": ["10.0.0.0/99"]}}, "apiServerCidrs"),
        ({"imagePullSecrets": [{"name": ""}]}, "imagePullSecrets"),
        ({"podMonitor": {"interval": "0s"}}, "interval"),
    ],
)
def test_bad_values_are_refused(namespace, values, words):
    helm = namespace.helm("template", values, check=False)
    assert helm.returncode == 1 and words in helm.stderr, helm


def test_upgrade_keeps_the_secrets_and_the_notes_remove_what_is_left(
    cluster, namespace, open_store
):
    notes = namespace.helm("install").stdout
    assert f"GRADCOORD_ADDRESS=gradcoord.{namespace.name}.svc:7411,gradcoord-ip." in notes
    assert "GRADCOORD_TLS_CA=a file with ca.crt of the Secret gradcoord\n" in notes
    secrets = {name: namespace.secret(name) for name in ("gradcoord", "gradcoord-tls")}
    assert secrets["gradcoord"]["ca.crt"] == secrets["gradcoord-tls"]["ca.crt"]
    store = open_store("gradcoord")
    store.call("swap_lease")
    store.call("swap_job", job="unfinished")

    namespace.helm("upgrade", {"logFormat": "text", "podMonitor": {"enabled": True}})
    assert "--log-format=text" in json.dumps(namespace.get("deployments/gradcoord"))
    assert {name: namespace.secret(name) for name in secrets} == secrets
    (endpoint,) = namespace.get("podmonitors/gradcoord")["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "gradcoord", "key": "token"}
    assert encode(secrets["gradcoord"]["token"]) not in Namespace(cluster).helm("template").stdout

    cluster.run("helm", "uninstall", "gradcoord", "-n", namespace.name)
    kinds = ("secrets", "deployments", "leases", "configmaps")
    assert [len(namespace.get(kind)["items"]) for kind in kinds] == [0, 0, 1, 1]
    cluster.run("kubectl", *re.search(r"kubectl (.* delete .*)", notes).group(1).split())
    assert not any(namespace.get(kind)["items"] for kind in kinds)


def test_release_without_tls_gets_it_only_when_asked(namespace):
    def has_tls():
        return "--tls-cert" in json.dumps(namespace.get("deployments/gradcoord")["spec"])

    notes = namespace.helm("install", {"tls": {"enabled": False}}).stdout
    assert "GRADCOORD_ALLOW_PLAINTEXT_TOKEN=1" in notes
    assert "would cut its workers off" in namespace.helm("upgrade", check=False).stderr
    assert not has_tls()
    namespace.helm("upgrade", {"tls": {"enabled": True}})
    assert has_tls()


def test_policy_lets_in_what_an_ambient_mesh_and_cilium_need(namespace):
    values = {"networkPolicy": {"istio": "ambient"}}
    *peers, probes = apply(namespace, values)["NetworkPolicy"]["spec"]["ingress"]
    assert [[port["port"] for port in rule["ports"]] for rule in peers] == [
        [7411, 15008],
        [7412, 15008],
    ]
    assert probes["from"][0] == {"ipBlock": {"cidr": "169.254.7.127/32"}}
    rendered = namespace.helm("template", {"networkPolicy": {"cilium": True}}).stdout
    (cilium,) = [o for o in yaml.safe_load_all(rendered) if o["kind"] == "CiliumNetworkPolicy"]
    assert cilium["spec"]["egress"] == [{"toEntities": ["kube-apiserver"]}]


def test_account_cannot_change_what_is_not_its_own(cluster, namespace, open_store):
    apply(namespace, {})
    token = namespace.token("gradcoord")
    namespace.wait_for_access(token, "configmaps")
    theirs = namespace.create("configmaps", "gradcoord-job-theirs", data={"a": "b"})

    def is_refused(method, resource, body=None):
        status, text = cluster.request(method, namespace.path(resource), body, token)
        return status == 403 and "only its own records" in text

    new = {"metadata": {"name": "new", "labels": {"gradcoord/store": "gradcoord"}}}
    wait_for(lambda: is_refused("POST", "configmaps?dryRun=All", new), "the policy")
    assert is_refused("POST", "leases", new)
    relabelled = {"metadata": new["metadata"] | {"name": "gradcoord-job-theirs"}}
    assert is_refused("PUT", "configmaps/gradcoord-job-theirs", relabelled)
    assert is_refused("DELETE", "configmaps/gradcoord-job-theirs")
    assert namespace.get("configmaps/gradcoord-job-theirs") == theirs

    store = open_store("gradcoord", credentials=namespace.credentials(token))
    store.call("swap_lease")
    version = store.call("swap_job", job="a", version=store.call("swap_job", job="a"))
    store.call("remove_job", job="a", version=version)
    cluster.call("POST", namespace.path("configmaps"), new)
    store.call("set_aside", key="new")
    assert namespace.records() == []


def test_account_may_do_what_the_store_does_and_no_more(cluster, namespace, open_store):
    apply(namespace, {})
    token = namespace.token("gradcoord")
    namespace.wait_for_access(token, "configmaps")
    user = f"system:serviceaccount:{namespace.name}:gradcoord"
    earlier = len(cluster.audited_calls(user))

    store = open_store("gradcoord", credentials=namespace.credentials(token))
    store.call("swap_lease")
    store.call("swap_lease", version=store.call("read_lease")["version"])
    store.call("swap_job", job="a")
    store.call("swap_job", job="a", version=store.call("read_job", job="a")["version"])
    store.call("remove_job", job="a", version=store.call("list_jobs")["jobs"][0]["version"])
    used = {(c["objectRef"]["resource"], c["verb"]) for c in cluster.audited_calls(user)[earlier:]}

    def rights(token, space):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        review = cluster.call("POST", path, {"spec": {"namespace": space}}, token)
        rules = review["status"]["resourceRules"]
        return {(r, verb) for rule in rules for r in rule["resources"] for verb in rule["verbs"]}

    of_anybody = rights(namespace.token("default"), namespace.name)
    assert rights(token, namespace.name) - of_anybody == used
    assert rights(token, "default") == of_anybody
    assert cluster.request("GET", namespace.path("leases/other"), token=token)[0] == 403
