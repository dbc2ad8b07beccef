"""The Dockerfile, the compose file and the manifests, as far as they can be checked with no container engine."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import rolloutd
from rolloutd import addresses
from rolloutd.config import load
from tests.support.daemons import ROLLOUTD, cli
from tests.support.machines import QUICK_PIP, Machine, as_user, needs_root, quick_python

REPOSITORY = Path(__file__).parents[2]
DEPLOY = REPOSITORY / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.2", int(sys.argv[1]))
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)
"""
# The tests' Python may lie in a private folder. The capability gives no right to write, which a connection needs.
READING_ALL = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def instructions(name):
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)


def manifest(name):
    return yaml.safe_load((KUBERNETES / name).read_text())


@pytest.fixture
def machine(tmp_path):
    with contextlib.closing(Machine(tmp_path / "root")) as machine:
        (machine.root / "etc/rolloutd").mkdir()
        yield machine


def copy_sources(root):
    """Carry out the COPY lines of the first stage."""
    ignored = (REPOSITORY / ".dockerignore").read_text().splitlines()
    for *sources, target in (line.split() for line in instructions("COPY") if not line.startswith("--from")):
        for source in sources:
            assert f"!{source}" in ignored
            place = root / os.path.join(instructions("WORKDIR")[0], target).lstrip("/")
            place = place / source if target.endswith("/") else place
            place.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (REPOSITORY / source).is_dir() else shutil.copy)(REPOSITORY / source, place)


@needs_root
def test_the_image_builds_from_what_it_copies_and_its_health_check_follows_the_daemon(machine, tmp_path):
    copy_sources(machine.root)
    build = re.sub(r" /(opt|etc)/", rf" {machine.root}/\1/", instructions("RUN")[0])
    path = f"{quick_python(tmp_path).parent}:{os.environ['PATH']}"
    environment = os.environ | QUICK_PIP | {"PATH": path} | dict(line.split("=") for line in instructions("ARG"))
    subprocess.run(build, shell=True, cwd=machine.root / "src", env=environment, check=True)
    uid, gid = instructions("USER")[0].split(":")
    assert f"useradd --uid {uid} --gid {gid} " in instructions("RUN")[1]
    for line in re.findall(r"install -d [^&]+", instructions("RUN")[1]):
        machine.output(*line.replace("-o rolloutd -g rolloutd", f"-o {uid} -g {gid}").split())

    (entry,), command = json.loads(*instructions("ENTRYPOINT")), json.loads(*instructions("CMD"))
    python, *check = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
    user = [*as_user(uid, gid), *READING_ALL]
    assert machine.run(*user, f"/opt/rolloutd/bin/{python}", *check).returncode == 1
    machine.start(*user, f"/opt/rolloutd/bin/{entry}", *command)
    machine.wait_for(lambda: machine.run(*user, f"/opt/rolloutd/bin/{python}", *check).returncode == 0, "health")
    assert machine.output(sys.executable, "-c", GET, *instructions("EXPOSE"), "/metrics") == "200\n"


def compose(**variables):
    command = [REPOSITORY / ".tools/compose/bin/docker-compose", "--env-file", os.devnull, "config", "--format=json"]
    return subprocess.run(command, cwd=DEPLOY, env=variables, capture_output=True, text=True)


VARIABLES = {"ROLLOUTD_FOLDER": "/srv/rolloutd", "ROLLOUTD_USER": "1000:1000", "GRAFANA_PASSWORD": "example"}


@pytest.fixture(scope="module")
def services():
    result = compose(**VARIABLES)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def binds(service):
    return {volume["target"]: Path(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"}


@pytest.mark.parametrize("name", VARIABLES)
def test_compose_asks_for_what_has_no_safe_default(name):
    result = compose(**VARIABLES | {name: ""})
    assert result.returncode != 0
    assert name in result.stderr


def test_compose_mounts_what_exists_and_publishes_on_loopback_only(services):
    sources = {source for service in services.values() for source in binds(service).values()}
    assert {source for source in sources if not source.exists()} <= {Path(VARIABLES["ROLLOUTD_FOLDER"])}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    build = services["rolloutd"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(DEPLOY / "Dockerfile")


def test_the_compose_services_find_each_other(services, tmp_path):
    mounts = binds(services["rolloutd"])
    config = load(str(mounts[json.loads(*instructions("CMD"))[-1]]))
    assert {os.path.dirname(path) for path in (config.listen.socket, config.spool.path)} <= set(mounts)

    for target, source in binds(services["prometheus"]).items():
        shutil.copy(source, tmp_path / os.path.basename(target))
    assert subprocess.run(["promtool", "check", "config", tmp_path / "prometheus.yml"]).returncode == 0
    (job,) = yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    assert job["job_name"] == "rolloutd"
    assert job["static_configs"] == [{"targets": [config.metrics.listen.replace("0.0.0.0", "rolloutd")]}]

    grafana = services["grafana"]
    assert (
        grafana["environment"]["PROMETHEUS_URL"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    )
    folder, name = os.path.split(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (binds(grafana)[folder] / name).exists()


def validate(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_manifests_fit_the_schema_and_a_misspelt_one_does_not():
    for name in [*manifest("kustomization.yaml")["resources"], "example-pod.yaml"]:
        validate(manifest(name))
    misspelt = (KUBERNETES / "daemonset.yaml").read_text().replace("livenessProbe", "livelinessProbe")
    with pytest.raises(kubernetes_validate.ValidationError, match="livelinessProbe"):
        validate(yaml.safe_load(misspelt))


def test_the_daemon_set_brings_a_priority_class_that_is_not_reserved_for_the_system():
    resources = map(manifest, manifest("kustomization.yaml")["resources"])
    classes = {one["metadata"]["name"]: one["value"] for one in resources if one["kind"] == "PriorityClass"}
    name = manifest("daemonset.yaml")["spec"]["template"]["spec"]["priorityClassName"]
    assert not name.startswith("system-")
    assert 0 < classes[name] <= 1_000_000_000


@pytest.mark.parametrize("path", ["config/container.yaml", "kubernetes/rolloutd.yaml"])
def test_the_configurations_take_a_bucket_from_the_environment(path):
    result = cli("check-config", DEPLOY / path, env=os.environ | {"ROLLOUTD_OUTPUT": "s3://bucket/rollouts"})
    assert result.returncode == 0, result.stderr
    assert yaml.safe_load(result.stdout)["output"]["path"] == "s3://bucket/rollouts"


def host_paths(pod, container):
    volumes = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}


def test_the_socket_and_the_spool_are_on_the_host(monkeypatch):
    monkeypatch.setenv("ROLLOUTD_OUTPUT", "s3://bucket/rollouts")
    config = load(str(KUBERNETES / "rolloutd.yaml"))
    pod, example = manifest("daemonset.yaml")["spec"]["template"]["spec"], manifest("example-pod.yaml")["spec"]
    daemon = host_paths(pod, *pod["containers"])
    on_the_host = {os.path.dirname(path) for path in (config.listen.socket, config.spool.path)}
    assert host_paths(pod, *pod["initContainers"]) == {path: daemon[path] for path in on_the_host}
    assert all(daemon[path] for path in on_the_host)
    folder = os.path.dirname(addresses.SYSTEM_SOCKET)
    assert host_paths(example, *example["containers"]) == {folder: daemon[folder]}


def user_of(pod):
    context = pod["securityContext"]
    return [*as_user(context["runAsUser"], context["runAsGroup"], *context.get("supplementalGroups", [])), *READING_ALL]


@needs_root
def test_the_daemon_set_answers_its_probes_and_records_the_example_pod(machine):
    pod, example = manifest("daemonset.yaml")["spec"]["template"]["spec"], manifest("example-pod.yaml")["spec"]
    (init,), (container,) = pod["initContainers"], pod["containers"]
    for name in manifest("kustomization.yaml")["configMapGenerator"][0]["files"]:
        shutil.copy(KUBERNETES / name, machine.root / "etc/rolloutd")
    machine.output("mkdir", *host_paths(pod, init))
    capabilities = "".join(f",+{name.lower()}" for name in init["securityContext"]["capabilities"]["add"])
    # Twice, as for a node's second pod.
    for _ in range(2):
        machine.output("setpriv", f"--bounding-set=-all{capabilities}", *init["command"])

    output = "/var/lib/rolloutd/bucket"
    daemon = machine.start(*user_of(pod), *ROLLOUTD, *container["args"], env={"ROLLOUTD_OUTPUT": output})
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
        get = [sys.executable, "-c", GET, ports[probe["port"]], probe["path"]]
        machine.wait_for(lambda get=get: machine.run(*get).stdout == "200\n", probe["path"])

    machine.output(*user_of(example), sys.executable, *example["containers"][0]["command"][1:])
    daemon.terminate()
    assert daemon.wait(60) == 0
    assert len(rolloutd.Dataset(machine.root / output[1:] / "cartpole")) == 1000
