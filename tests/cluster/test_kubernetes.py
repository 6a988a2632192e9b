"""Against a real API server and the real Dask operator. There is no node, so pods are never scheduled."""

import base64
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kr8s
import pytest
from cluster.results import assert_same
from cluster.services import HOST, accepts, free_port, until

import skysift
from skysift.cluster import manifests
from skysift.cluster.profiles import load_profile

DEPLOY = Path(__file__).parents[2] / "deploy"
STRICT = ("apply", "--dry-run=server", "--validate=strict", "-f", "-")
EXAMPLES = sorted(DEPLOY.glob("kubernetes/*.yaml"))


def test_manifests_pass_a_strict_dry_run_that_a_misspelt_one_fails(kubernetes):
    profile = load_profile(DEPLOY / "profiles/kubernetes.yaml")
    made = json.dumps(manifests.dask_cluster(profile, "skysift-test", "default"))

    for text in [made, *(file.read_text() for file in EXAMPLES)]:
        assert "server dry run" in kubernetes.kubectl(*STRICT, input=text)
        misspelt = text.replace("containers", "contaners").replace("rules:", "rulez:")
        done = subprocess.run([*kubernetes.command, *STRICT], input=misspelt, capture_output=True, text=True)
        assert done.returncode != 0 and "unknown field" in done.stderr


def listed(kubernetes, kind, namespace):
    return json.loads(kubernetes.kubectl("get", kind, "-n", namespace, "-o", "json"))["items"]


def test_without_an_operator_the_run_says_so_and_leaves_nothing(kubernetes, cli, survey, tmp_path):
    (tmp_path / "k.yaml").write_text("type: kubernetes\nimage: skysift\nwait: 2s\n")

    done = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", "k.yaml", status=1)

    assert "No Dask operator took up" in done.stderr
    assert not listed(kubernetes, "daskclusters,secrets", "default")


def test_a_ready_pod_that_cannot_be_reached_is_explained(kubernetes, tmp_path, monkeypatch):
    monkeypatch.setattr("skysift.cluster.clients.CONNECT_SECONDS", 0.5)
    kubernetes.kubectl("create", "namespace", "far")
    kubernetes.kubectl("create", "serviceaccount", "default", "-n", "far")
    (tmp_path / "k.yaml").write_text("type: kubernetes\nimage: skysift\nnamespace: far\nwait: 1min\n")

    def report_a_ready_pod():
        (cluster,) = until(lambda: listed(kubernetes, "daskclusters", "far"))
        labels = ",".join(map("=".join, manifests.scheduler_labels(cluster["metadata"]["name"]).items()))
        kubernetes.kubectl("run", "scheduler", "-n", "far", "--image=skysift", f"--labels={labels}")
        conditions = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
        status = json.dumps({"status": {"phase": "Running", "conditions": conditions}})
        kubernetes.kubectl("patch", "pod/scheduler", "-n", "far", "--subresource=status", "-p", status)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(report_a_ready_pod)
        unreached = pytest.raises(skysift.SkysiftError, match=f"runs, but not at tls://{HOST}:")
        with unreached, skysift.connect(tmp_path / "k.yaml"):
            pass

    assert not listed(kubernetes, "daskclusters,secrets", "far")


def test_a_pod_and_a_cluster_that_vanish_are_explained(kubernetes, tmp_path, monkeypatch):
    kubernetes.kubectl("create", "namespace", "gone")
    (tmp_path / "k.yaml").write_text("type: kubernetes\nimage: skysift\nnamespace: gone\n")

    def list_and_lose(api, *_, **__):
        kubernetes.kubectl("delete", "daskclusters", "--all", "-n", "gone")
        return [kr8s.objects.Pod({"metadata": {"name": "replaced", "namespace": "gone"}}, api=api)]

    monkeypatch.setattr(kr8s.Api, "get", list_and_lose)
    lost = pytest.raises(skysift.SkysiftError, match=r"did not take the cluster .*skysift-\w+ does not exist")
    with lost, skysift.connect(tmp_path / "k.yaml"):
        pass


def test_a_refusal_and_a_missing_image_are_explained(kubernetes, cli, survey, tmp_path, monkeypatch):
    monkeypatch.delenv("SKYSIFT_IMAGE", raising=False)
    with pytest.raises(skysift.SkysiftError, match="needs an image"), skysift.connect("kubernetes"):
        pass
    (tmp_path / "k.yaml").write_text("type: kubernetes\nimage: skysift\nnamespace: absent\n")

    done = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", "k.yaml", status=1)

    assert 'namespaces "absent" not found' in done.stderr and "may be left" not in done.stderr


def test_the_operator_deploys_commands_that_work_and_sigterm_deletes_them(
    kubernetes, processes, survey, tmp_path
):
    kubernetes.kubectl("create", "namespace", "survey")
    operator = [
        "-m",
        "kopf",
        "run",
        "--standalone",
        "-n",
        "survey",
        "-m",
        "dask_kubernetes.operator.controller",
    ]
    processes.start(sys.executable, *operator)
    (tmp_path / "k.yaml").write_text("type: kubernetes\nimage: skysift\nnamespace: survey\nworkers: 2\n")
    command = [sys.executable, "-m", "skysift", "scan", survey.cube, "-o", "unused.zarr"]
    driver = processes.start(*command, "--cluster", "k.yaml")
    until(lambda: len(listed(kubernetes, "deployments", "survey")) == 3)
    (service,), (secret,) = (listed(kubernetes, kind, "survey") for kind in ("services", "secrets"))
    deployments = listed(kubernetes, "deployments", "survey")
    driver.send_signal(signal.SIGTERM)

    assert driver.wait(60) == 128 + signal.SIGTERM
    assert not listed(kubernetes, "daskclusters,secrets", "survey")

    # Run each container's command here, with loopback for its Service and a folder for its Secret.
    port = free_port()
    for name, data in secret["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(data))
    for deployment in deployments:
        pod = deployment["spec"]["template"]
        (container,) = pod["spec"]["containers"]
        is_served = service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert is_served == (container["name"] == "scheduler")
        changes = {
            container["volumeMounts"][0]["mountPath"]: str(tmp_path),
            f"{service['metadata']['name']}.survey.svc": HOST,
            "0.0.0.0": HOST,
            str(service["spec"]["ports"][0]["port"]): str(port),
            **{f"$({entry['name']})": entry.get("value", HOST) for entry in container.get("env", [])},
        }
        words = container["args"]
        for old, new in changes.items():
            words = [word if word.startswith(str(tmp_path)) else word.replace(old, new) for word in words]
        assert words[words.index("--host") + 1] == HOST
        assert is_served or words[1] == f"tls://{HOST}:{port}"
        processes.start(sys.executable, "-m", *container["command"], *words)
    keys = "tls_ca: tls.crt\ntls_cert: tls.crt\ntls_key: tls.key\n"
    (tmp_path / "pods.yaml").write_text(f"type: existing\naddress: tls://{HOST}:{port}\n{keys}")
    until(lambda: accepts(port))
    with skysift.connect(tmp_path / "pods.yaml"):
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    assert_same(tmp_path / "out.zarr", survey.maps)
