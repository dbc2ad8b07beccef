"""The rules, the dashboard and the runbook, held against a real Prometheus that watches a loaded daemon."""

import itertools
import json
import math
import re
import shutil
import urllib.parse
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import rolloutd
from rolloutd.config import Config
from rolloutd.protocol.messages import REASONS
from tests.support.daemons import Daemon, wait_for
from tests.support.prometheus import SHIPPED, Prometheus, promtool

ROOT = Path(__file__).parents[2]
GRAFANA = ROOT / "deploy" / "grafana"
DASHBOARD = json.loads((GRAFANA / "dashboards" / "rolloutd.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
RULES = {rule["alert"]: rule for rule in yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]}
RUNBOOK = (ROOT / "docs" / "runbook.md").read_text()

# Each round of load writes these episodes, as (steps, reward a step).
EPISODES = {"ALE/Pong-v5": [(10, 2.0), (30, -1.0)], "cartpole": [(50, 1.0)]}
FIRING = {"RolloutdSpoolDamaged", "RolloutdBatchesRefused", "RolloutdSamplesDropped"}


def steps_of(count, reward):
    last = np.arange(count) == count - 1
    # Too noisy for the writer to compress, which leaves that to the daemon's workers.
    obs = np.zeros((count, 84, 84), np.uint8)
    obs[:, :30] = np.random.default_rng(0).integers(0, 256, (count, 30, 84))
    return {"obs": obs, "rewards": np.full(count, reward), "terminateds": last}


def play(*writers):
    for writer, episodes in zip(writers, EPISODES.values(), strict=True):
        for count, reward in episodes:
            with writer.episode() as episode:
                episode.write(steps_of(count, reward))
        writer.publish()


def damage_the_spool(daemon):
    noise = np.random.default_rng(0).bytes(4096)  # the spool cannot compress it, so it can be found there
    with daemon.writer("damaged") as writer:
        writer.append({"x": noise})
        writer.flush()
        writer.append({"x": b"intact"})
    daemon.kill()
    (segment,) = (path for path in daemon.spool.rglob("*.seg") if noise in path.read_bytes())
    segment.write_bytes(segment.read_bytes().replace(noise, bytes(len(noise))))


def drop_samples(daemon):
    writer = daemon.writer("dropping", on_full="drop", buffer_size=1 << 20)
    with pytest.warns(rolloutd.RecordingWarning):
        wait_for(lambda: writer.append({"x": np.zeros(1 << 19, np.uint8)}) or writer.dropped, "a drop")
    return writer


def be_refused(daemon):
    with pytest.raises(rolloutd.RefusedError):
        daemon.publish("absent")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """All the trouble comes before the first scrape, where `increase` cannot see it."""
    folder = tmp_path_factory.mktemp("monitoring")
    with closing(Daemon(folder / "daemon")) as daemon:
        damage_the_spool(daemon.start())
        dropping = drop_samples(daemon)
        daemon.start()
        dropping.close()
        be_refused(daemon)
        instance = urllib.parse.urlsplit(daemon.status().metrics).netloc
        # One stream has a codec, so that every pool has work.
        coded = {"obs": rolloutd.Column(codec="png")}
        with daemon.writer("ALE/Pong-v5", columns=coded) as pong, daemon.writer("cartpole") as cartpole:
            # A first scrape in the middle of a round would shift the means.
            play(pong, cartpole)
            with closing(Prometheus(folder, instance)) as prometheus:
                prometheus.wait()
                at = load(prometheus, pong, cartpole)
                yield SimpleNamespace(daemon=daemon, prometheus=prometheus, instance=instance, at=at)


def load(prometheus, pong, cartpole):
    """Returns the time of a scrape that has seen all of it."""

    def scrape_with(count):
        samples = 'rolloutd_samples_total{stream="cartpole"}'
        return wait_for(lambda: prometheus.query(f"timestamp({samples}) and {samples} == {count}"), "a scrape")[0][1]

    for rounds in range(1, 5):
        scrape_with(rounds * 50)
        play(pong, cartpole)
    with cartpole.episode() as unfinished:
        unfinished.write(steps_of(1, 1.0) | {"terminateds": [False]})
    cartpole.flush()
    return scrape_with(251)


def fill_in(query, **chosen):
    """As Grafana does, with "All" and the default window unless a value is chosen."""
    values = {name: variable.get("allValue", variable["current"]["value"]) for name, variable in VARIABLES.items()}
    values |= {"__rate_interval": "1m"} | chosen
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], query)


def shown(watched, title, **chosen):
    """A panel's values by their legend."""
    values = {}
    for target in PANELS[title]["targets"]:
        series = watched.prometheus.query(fill_in(target["expr"], **chosen), watched.at)
        assert series, f"no data from {target['expr']}"
        for labels, value in series:
            legend = target.get("legendFormat", "").replace("{{", "{").replace("}}", "}").format_map(labels)
            assert legend not in values, f"two series are called {legend!r}"
            values[legend] = value
    return values


def test_the_configuration_is_valid_and_scrapes_the_default_address():
    assert f"{len(RULES)} rules found" in promtool("check", "config", "--lint-fatal", SHIPPED / "prometheus.yml")
    (job,) = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [Config().metrics.listen]}]


def test_the_rules_pass_unit_tests_in_which_each_fires_and_does_not():
    promtool("test", "rules", SHIPPED / "alerts_test.yml")
    tests = yaml.safe_load((SHIPPED / "alerts_test.yml").read_text())["tests"]
    cases = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test["alert_rule_test"]}
    assert cases == set(itertools.product(RULES, (True, False)))


def test_each_alert_links_to_its_own_full_entry_in_the_runbook():
    entries = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", RUNBOOK, re.MULTILINE | re.DOTALL))
    assert list(entries) == list(RULES)
    for name, entry in entries.items():
        assert RULES[name]["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert re.findall(r"^\*\*(\w+)\.\*\*", entry, re.MULTILINE) == ["Meaning", "Data", "Action"]
    assert [reason for reason in REASONS if f"`{reason}`" not in entries["RolloutdBatchesRefused"]] == []


def test_the_dashboard_uses_the_provisioned_data_source():
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/rolloutd.yml").read_text())["datasources"]
    (provider,) = yaml.safe_load((GRAFANA / "provisioning/dashboards/rolloutd.yml").read_text())["providers"]
    scrape_interval = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())["global"]["scrape_interval"]

    assert VARIABLES["datasource"]["current"] == {"text": source["name"], "value": source["uid"]}
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
    assert source["jsonData"]["timeInterval"] == scrape_interval
    assert f"{provider['options']['path']}/rolloutd.json" in (ROOT / "docs" / "monitoring.md").read_text()


def test_panels_are_described_and_tile_the_page():
    cells = []
    for panel in DASHBOARD["panels"]:
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        cells += itertools.product(range(y, y + h), range(x, x + w))
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
    for key in ("id", "title"):
        assert len({(panel["type"] == "row", panel[key]) for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS.values())


def test_a_scrape_passes_promtools_checks(watched):
    assert promtool("check", "metrics", input=watched.daemon.scrape()) == ""


def test_every_metric_that_is_named_is_served(watched):
    families = text_string_to_metric_families(watched.daemon.scrape())
    served = {sample.name for family in families for sample in family.samples}
    texts = [json.dumps(DASHBOARD), json.dumps(RULES), RUNBOOK]
    named = [set(re.findall(r"(?:rolloutd|process)_\w+", text)) for text in texts]
    assert all(named)
    assert set.union(*named) - served == set()


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_gives_finite_data(watched, title):
    everything = shown(watched, title)
    narrowed = shown(watched, title, instance=watched.instance, stream="cartpole")
    assert all(map(math.isfinite, [*everything.values(), *narrowed.values()])), everything
    assert "ALE/Pong-v5" not in narrowed


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_shows_nothing_of_a_daemon_that_is_not_chosen(watched, title):
    for target in PANELS[title]["targets"]:
        series = watched.prometheus.query(fill_in(target["expr"], instance="another"), watched.at)
        assert series == ([({}, 0)] if title == "Alerts firing" else [])


def test_the_runbooks_query_gives_data(watched):
    (query,) = re.findall(r"```promql\n(.*?)```", RUNBOOK, re.DOTALL)
    assert watched.prometheus.query(query, watched.at)


def test_the_variables_offer_the_daemon_and_its_streams(watched):
    offered = {}
    for name, variable in VARIABLES.items():
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", fill_in(variable["query"])).groups()
            offered[name] = set(watched.prometheus.get(f"label/{label}/values", {"match[]": selector}))
    assert offered == {"instance": {watched.instance}, "stream": {*EPISODES, "damaged", "dropping"}}


def test_the_panels_show_what_happened(watched):
    assert shown(watched, "Mean return") == pytest.approx({"ALE/Pong-v5": -5, "cartpole": 50})
    assert shown(watched, "Mean length") == pytest.approx({"ALE/Pong-v5": 20, "cartpole": 50})
    assert shown(watched, "Damage") == {"damaged places": 1, "lost samples": 1}
    disk, size = shown(watched, "Free disk"), shutil.disk_usage(watched.daemon.spool).total
    assert 0 < disk[f"{watched.instance} free"] < disk[f"{watched.instance} size"] == size
    assert shown(watched, "Writers") == {"": 2}
    assert shown(watched, "Daemons down") == {"": 0}
    assert shown(watched, "Backlog")["cartpole"] == 1
    assert shown(watched, "Compression ratio")["cartpole"] > 2
    assert all(0 < use <= 1 for use in shown(watched, "Worker use").values())


def test_trouble_from_before_the_first_scrape_fires_its_alerts_and_no_others(watched):
    (group,) = watched.prometheus.get("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(RULES, "ok")
    assert {rule["name"] for rule in group["rules"] if rule["state"] == "firing"} == FIRING
    assert set(shown(watched, "Alerts")) == FIRING
    assert shown(watched, "Alerts firing") == {"": len(FIRING)}
