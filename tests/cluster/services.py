"""Real servers for the tests, each on loopback with ports of its own."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import yaml
from distributed import Security

from skysift.cluster.clients import key_files

HOST = "127.0.0.1"
HTTP = ["--no-dashboard", "--dashboard-address", f"{HOST}:0"]


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("SKYSIFT_REQUIRE_SERVICES") else pytest.skip)(f"this needs {what}")


def require_programs(*names):
    require(all(map(shutil.which, names)), ", ".join(names))


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return result


def output(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def succeeds(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, timeout=60, **options).returncode == 0


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_hosts(processes):
    sockets = [entry for process in processes for entry in process.net_connections()]
    return {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}


class Processes(contextlib.AbstractContextManager):
    """Starts programs with a log each, and kills them with their children at the end."""

    def __init__(self, folder):
        self.folder, self._started = Path(folder), []

    def start(self, *words, **environment):
        log = self.folder / f"{len(self._started)}-{Path(str(words[0])).name}.log"
        with log.open("wb") as file:
            line, env = list(map(str, words)), os.environ | environment
            process = psutil.Popen(line, env=env, stdout=file, stderr=file, cwd=self.folder)
        self._started.append(process)
        return process

    def __exit__(self, *error):
        for process in reversed(self._started):
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def write_key(folder):
    for name, text in key_files(Security.temporary()).items():
        (folder / name).write_text(text)


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Dask(Processes):
    """`dask scheduler` and `dask worker` processes that use TLS, and a profile for them."""

    def __init__(self, folder):
        super().__init__(folder)
        write_key(folder)
        self._port = free_port()
        self.address = f"tls://{HOST}:{self._port}"
        self._options = ["--host", HOST, "--protocol", "tls", *HTTP]
        self._options += ["--tls-ca-file", "tls.crt", "--tls-cert", "tls.crt", "--tls-key", "tls.key"]
        self.profile = folder / "cluster.yaml"
        keys = "tls_ca: tls.crt\ntls_cert: tls.crt\ntls_key: tls.key\n"
        self.profile.write_text(f"type: existing\naddress: {self.address}\n{keys}")

    def start_scheduler(self):
        self.scheduler = self.start(
            sys.executable, "-m", "dask", "scheduler", "--port", self._port, *self._options
        )
        until(lambda: accepts(self._port))

    def start_worker(self, *options, python=(sys.executable,), **environment):
        command = [*python, "-m", "dask", "worker", self.address, "--no-nanny", "--nthreads", 1]
        return self.start(*command, *self._options, *options, **environment)


class Minio(Processes):
    def __init__(self, folder):
        require_programs("minio")
        super().__init__(folder)
        self._address = f"{HOST}:{free_port()}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def launch(self):
        self.server = self.start(
            *("minio", "server", "--address", self._address, "--certs-dir", "certs", self.folder / "data"),
            MINIO_ROOT_USER=self.environment["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=self.environment["AWS_SECRET_ACCESS_KEY"],
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        )
        until(self._is_ready)

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            direct.open(f"http://{self._address}/minio/health/cluster", timeout=5),
        ):
            return True


class Slurm(Processes):
    def __init__(self, folder):
        require_programs("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
        require(os.geteuid() == 0, "root, to run Slurm")
        # Slurm listens wherever the host's name leads.
        require(socket.gethostbyname(socket.gethostname()) == HOST, f"a host name that resolves to {HOST}")
        super().__init__(folder)
        self.environment = {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def launch(self):
        here, node = self.folder, socket.gethostname().split(".")[0]
        here.chmod(0o755)
        settings = f"""
            ClusterName=test
            SlurmctldHost={node}({HOST})
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmUser=root
            AuthInfo=socket={here}/socket
            StateSaveLocation={here}/state
            SlurmdSpoolDir={here}/spool
            SlurmctldPidFile={here}/controller.pid
            SlurmdPidFile={here}/node.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_Core_Memory
            SchedulerParameters=batch_sched_delay=0
            SlurmdParameters=config_overrides
            ReturnToService=2
            KillWait=3
            NodeName={node} NodeAddr={HOST} CPUs=4 RealMemory=16000
            PartitionName=main Nodes={node} Default=YES State=UP
        """
        (here / "slurm.conf").write_text("\n".join(map(str.strip, settings.splitlines())))
        for name in ("state", "spool"):
            (here / name).mkdir()
        output("mungekey", "-c", "-k", here / "key")
        files = [f"--{name}-file={here}/{name}" for name in ("key", "pid", "seed")]
        self.start("munged", "-F", "-S", here / "socket", *files, f"--origin={HOST}")
        until(lambda: succeeds("munge", "-n", "-S", here / "socket"))
        for daemon in ("slurmctld", "slurmd"):
            self.start(daemon, "-D", **self.environment)
        until(lambda: self.run("sinfo", "-h", "-o", "%T").strip() == "idle")

    def run(self, *words):
        return output(*words, env=os.environ | self.environment)

    def jobs(self, *options):
        return self.run("squeue", "-h", "-o", "%i", *options).split()

    def drain(self):
        self.run("scancel", "-p", "main")
        until(lambda: not self.jobs())


class GridEngine(Processes):
    """Its daemons listen on every interface, so they get a network of their own, which has only loopback."""

    SHARE, TOOLS = Path("/usr/share/gridengine"), Path("/usr/lib/gridengine")

    def __init__(self, folder):
        require_programs("sge_qmaster", "sge_execd", "qsub", "unshare", "nsenter", "ip")
        require(os.geteuid() == 0 and succeeds("unshare", "-n", "-u", "true"), "root, to run Grid Engine")
        super().__init__(folder)
        ports = {"SGE_QMASTER_PORT": "6444", "SGE_EXECD_PORT": "6445"}
        self.environment = {"SGE_ROOT": str(folder), "SGE_CELL": "default", **ports}

    def launch(self):
        here = self.folder
        holder = self.start(
            "unshare", "-n", "-u", "sh", "-c", "ip link set lo up; hostname localhost; exec sleep inf"
        )
        until(lambda: holder.name() == "sleep")
        self.inside = ["nsenter", "-t", str(holder.pid), "-n", "-u"]
        for name in ("default/common", "spooldb", "qmaster/job_scripts", "execd"):
            (here / name).mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (here / name).symlink_to(f"/var/lib/gridengine/{name}")
        changes = {"/var/spool/gridengine": str(here), "sgeadmin": "none", "/usr/bin/mail": "/bin/true"}
        changes |= {" 1000\n": " 0\n", "00:00:40": "00:00:02"}
        for name in ("bootstrap", "configuration"):
            text = (self.SHARE / f"default-{name}").read_text()
            for old, new in changes.items():
                text = text.replace(old, new)
            (here / "default/common" / name).write_text(text)
        (here / "default/common/act_qmaster").write_text("localhost\n")
        resources = self.SHARE / "util/resources"
        self.run(self.TOOLS / "spoolinit", "berkeleydb", "libspoolb", here / "spooldb", "init")
        defaults = {
            "configuration": here / "default/common/configuration",
            "complexes": resources / "centry",
            "usersets": resources / "usersets",
            "managers": "root",
        }
        for kind, source in defaults.items():
            self.run(self.TOOLS / "spooldefaults", kind, source)
        self.start(*self.inside, "sge_qmaster", SGE_ND="1", **self.environment)
        until(lambda: succeeds(*self.inside, "qconf", "-as", "localhost", env=os.environ | self.environment))
        self.run("qconf", "-Ap", resources / "pe/smp")
        queue = {
            "qname": "all.q",
            "hostlist": "localhost",
            "load_thresholds": "NONE",
            "pe_list": "smp",
            "slots": 8,
        }
        self._configure("-Aq", self.run("qconf", "-sq"), queue)
        self._configure("-Msconf", self.run("qconf", "-ssconf"), {"schedule_interval": "0:0:1"})
        self.start(*self.inside, "sge_execd", SGE_ND="1", **self.environment)
        until(lambda: "all.q" in self.run("qstat", "-f") and "-NA-" not in self.run("qstat", "-f"))

    def _configure(self, option, template, changes):
        settings = dict(line.split(None, 1) for line in template.splitlines()) | changes
        (file := self.folder / "settings").write_text(
            "".join(f"{key} {value}\n" for key, value in settings.items())
        )
        self.run("qconf", option, file)

    def run(self, *words, **options):
        return output(*self.inside, *words, env=os.environ | self.environment, **options)


class Kubernetes(Processes):
    """An API server that knows the Dask operator's kinds. It has no node, so no pod runs."""

    def __init__(self, folder):
        require_programs("etcd", "kube-apiserver", "kubectl")
        require(find_spec("dask_kubernetes"), "dask-kubernetes")
        super().__init__(folder)
        self.environment = {"KUBECONFIG": str(folder / "config")}

    def launch(self):
        here, token, port = self.folder, secrets.token_hex(16), free_port()
        store, peer = (f"http://{HOST}:{free_port()}" for _ in range(2))
        server = f"https://{HOST}:{port}"
        (here / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        write_key(here)
        self.start(
            *("etcd", "--data-dir=etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        self.start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=certs"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-cluster-ip-range=10.0.0.0/24", f"--service-account-issuer={server}"),
            *("--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key"),
        )
        cluster = {"server": server, "certificate-authority": str(here / "certs/apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (here / "config").write_text(yaml.safe_dump(config))
        self.command = ["kubectl", "--kubeconfig", here / "config", "--cache-dir", here / "cache"]
        until(lambda: accepts(port) and succeeds(*self.command, "get", "--raw", "/readyz"))
        package = Path(find_spec("dask_kubernetes").origin).parent
        kinds = package / "operator/deployment/helm/dask-kubernetes-operator/crds"
        self.kubectl("apply", "--server-side", "-f", kinds)
        self.kubectl("wait", "--for", "condition=Established", "crd", "--all")

    def kubectl(self, *words, **options):
        return output(*self.command, *words, **options)
