"""A profile as Kubernetes objects: a DaskCluster for the Dask operator, and the Secret with its key."""

import math
from typing import Any

from distributed import Security

from skysift.cluster.clients import MEMORY, NO_DASHBOARD, WORKERS, key_files, tls_arguments
from skysift.cluster.profiles import Profile

PORT = 8786
OPERATOR_PORT = 8788
_KEYS = "/etc/skysift-tls"
_LABELS = {"app.kubernetes.io/managed-by": "skysift"}
_SCHEDULER_MEMORY = 2 * 10**9


def scheduler_address(name: str, namespace: str) -> str:
    """Inside the cluster, at the Service that the operator makes."""
    return f"tls://{name}-scheduler.{namespace}.svc:{PORT}"


def scheduler_labels(name: str) -> dict[str, str]:
    return {"dask.org/cluster-name": name, "dask.org/component": "scheduler"}


def dask_cluster(profile: Profile, name: str, namespace: str) -> dict[str, Any]:
    threads, memory = profile.threads or 1, profile.memory or MEMORY
    page = ("--dashboard-address", profile.dashboard) if profile.dashboard else NO_DASHBOARD
    # Every interface of the pod: the Service comes in by its address, and a forwarded port by loopback.
    listening = ["--host", "0.0.0.0", "--port", str(PORT), *page]
    listening += [
        "--preload",
        "skysift.cluster.operator_api",
        "--operator-address",
        f"0.0.0.0:{OPERATOR_PORT}",
    ]
    ports = {"tcp-comm": PORT, "http-dashboard": OPERATOR_PORT}  # the names that the operator looks for
    scheduler = _pod(profile, name, ["scheduler", *listening], 1, _SCHEDULER_MEMORY)
    scheduler["containers"][0] |= {
        "ports": [{"name": key, "containerPort": port, "protocol": "TCP"} for key, port in ports.items()],
        "readinessProbe": {"tcpSocket": {"port": "tcp-comm"}, "periodSeconds": 5},
    }
    sizes = ["--nthreads", str(threads), "--memory-limit", str(memory)]
    identity = ["--name", "$(DASK_WORKER_NAME)", "--host", "$(POD_IP)"]
    address = scheduler_address(name, namespace)
    worker = _pod(profile, name, ["worker", address, *sizes, *identity, *NO_DASHBOARD], threads, memory)
    _give_data(worker, profile, address)
    service = {
        "type": "ClusterIP",
        "selector": scheduler_labels(name),
        "ports": [
            {"name": key, "protocol": "TCP", "port": port, "targetPort": key} for key, port in ports.items()
        ],
    }
    return {
        "apiVersion": "kubernetes.dask.org/v1",
        "kind": "DaskCluster",
        "metadata": {"name": name, "namespace": namespace, "labels": _LABELS},
        "spec": {
            "idleTimeout": math.ceil(profile.idle_timeout),
            "scheduler": {"spec": scheduler, "service": service},
            "worker": {"replicas": profile.workers or WORKERS, "spec": worker},
        },
    }


def key_secret(cluster: dict[str, Any], security: Security) -> dict[str, Any]:
    """Owned by a DaskCluster that the server has accepted, so that deleting the cluster deletes the key."""
    name, namespace, uid = (cluster["metadata"][key] for key in ("name", "namespace", "uid"))
    owner = {"apiVersion": cluster["apiVersion"], "kind": cluster["kind"], "name": name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/tls",
        "metadata": {"name": name, "namespace": namespace, "labels": _LABELS, "ownerReferences": [owner]},
        "stringData": key_files(security),
    }


def _pod(profile: Profile, name: str, arguments: list[str], cores: int, memory: int) -> dict[str, Any]:
    container = {
        "name": arguments[0],
        "image": profile.image,
        "command": ["dask"],
        "args": [*arguments, *tls_arguments(_KEYS)],
        "resources": {
            "requests": {"cpu": str(cores), "memory": str(memory)},
            "limits": {"memory": str(memory)},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "tls", "mountPath": _KEYS, "readOnly": True}],
    }
    return {
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "tls", "secret": {"secretName": name}}],
        **({"serviceAccountName": profile.service_account} if profile.service_account else {}),
    }


def _give_data(worker: dict[str, Any], profile: Profile, address: str) -> None:
    (container,) = worker["containers"]
    # The operator would set a tcp:// address. Kubernetes expands $(NAME) in a value, and reads $$ as $.
    variables = {**profile.environment, "DASK_SCHEDULER_ADDRESS": address}
    container["env"] = [{"name": key, "value": text.replace("$", "$$")} for key, text in variables.items()]
    container["env"].append({"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    container["envFrom"] = [{"secretRef": {"name": secret}} for secret in profile.secrets]
    for number, (claim, path) in enumerate(profile.volumes.items()):
        worker["volumes"].append({"name": f"data-{number}", "persistentVolumeClaim": {"claimName": claim}})
        container["volumeMounts"].append({"name": f"data-{number}", "mountPath": path})
