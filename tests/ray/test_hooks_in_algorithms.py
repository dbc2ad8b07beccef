"""The hooks through an algorithm's life: evaluation, added policies, checkpoints, failures and the end."""

import os
import shutil
import tempfile

import pytest
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOTorchPolicy

import rolloutd
from rolloutd.rllib import RecordingCallback, record
from tests.support.daemons import wait_for
from tests.support.rllib_envs import Counting, Earning, Turns
from tests.support.rllib_runners import STACKS, ppo, runner_of, told


@pytest.mark.parametrize("hook", ["old", "new", "callback"])
@pytest.mark.parametrize("is_named", [False, True])
def test_evaluation_on_the_training_runner_stays_out_of_training(daemon, stream, hook, is_named):
    config = ppo("old" if hook == "old" else "new", Earning).evaluation(evaluation_duration=3)
    config.env_runners(num_envs_per_env_runner=1, batch_mode="complete_episodes")
    options = {"address": daemon.address, "evaluation": f"{stream}-eval" if is_named else None}
    if hook == "callback":
        config.callbacks(on_sample_end=RecordingCallback(stream, **options))
    else:
        record(config, stream, **options)
    with told() as said:
        algorithm = config.build_algo()
        algorithm.train(), algorithm.evaluate(), algorithm.train(), algorithm.stop()
    assert said == []
    assert [episode.length for episode in daemon.dataset(stream).episodes(finished=True)] == [6] * 20
    if is_named:
        evaluation = daemon.dataset(f"{stream}-eval")
        assert (len(evaluation), [run.metadata["evaluation"] for run in evaluation.runs.values()]) == (18, [True])


def test_evaluation_that_goes_on_with_trainings_episodes_is_told(daemon, stream):
    config = ppo("old", Earning).evaluation(evaluation_duration=1)
    algorithm = record(config, None, evaluation=stream, address=daemon.address).build_algo()
    algorithm.train()
    with pytest.warns(rolloutd.RecordingWarning, match="set evaluation_interval"):
        algorithm.evaluate()
    algorithm.stop()
    assert len(daemon.dataset(stream)) == 10


def with_rival(worker, **spec):
    def policy_of(agent, *_, **__):
        return "default_policy" if agent == "steady" else "rival"

    worker.add_policy("rival", PPOTorchPolicy, policy_mapping_fn=policy_of, **spec)
    return worker


@pytest.mark.no_cluster
def test_an_added_policy_joins_the_default_policys_table_also_after_a_restart(daemon, stream):
    config = record(ppo("old", Turns), stream, address=daemon.address)
    with told() as said:
        first = runner_of(config)
        first.sample(), with_rival(first)
        for _ in range(5):
            first.sample()
        second = with_rival(runner_of(config))
        second.sample()
    assert sum("add_policy has added 'rival'" in text for text in said) == 2
    rows = daemon.dataset(stream).read()
    assert len(set(zip(rows["run_id"], rows["module_id"], strict=True))) == 4


@pytest.mark.no_cluster
@pytest.mark.parametrize(("env", "model"), [(Counting, {}), (Turns, {"use_lstm": True, "lstm_cell_size": 2})])
def test_an_added_policy_that_does_not_fit_the_table_gets_another_stream(daemon, stream, env, model):
    worker = runner_of(record(ppo("old", env), stream, address=daemon.address))
    with told() as said:
        batches = [worker.sample()]
        with_rival(worker, config={"model": model})
        batches += [worker.sample() for _ in range(5)]
    assert any(f"{stream}-added" in text for text in said)
    for dataset, policy in (daemon.dataset(stream), "default_policy"), (daemon.dataset(f"{stream}-added"), "rival"):
        sampled = [batch[policy]["obs"].tolist() for batch in batches if policy in batch.policy_batches]
        assert len(dataset) == len({tuple(obs) for rows in sampled for obs in rows}) > 0


@STACKS
def test_a_checkpoint_finds_the_users_daemon_when_its_own_has_ended(stack, make_daemon, monkeypatch, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        os.mkdir(f"{runtime}/rolloutd", 0o700)
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        served = make_daemon(listen={"socket": f"{runtime}/rolloutd/rolloutd.sock"}).start()
        monkeypatch.setenv("ROLLOUTD_ADDRESS", f"{runtime}/ended/rolloutd.sock")
        os.mkdir(f"{runtime}/ended")
        algorithm = record(ppo(stack, Earning), "restored", timeout=5).build_algo()
        algorithm.save(tmp_path / "checkpoint"), algorithm.stop()
        shutil.rmtree(f"{runtime}/ended")
        monkeypatch.delenv("ROLLOUTD_ADDRESS")

        algorithm = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
        algorithm.train(), algorithm.stop()
        assert len(served.dataset("restored")) >= 60


@pytest.mark.no_cluster
def test_the_output_function_of_version_1_records(daemon, stream):
    """Version 1's checkpoints hold this function's code, and name the two classes by these modules."""
    from rolloutd.rllib.old_stack import BatchOutput
    from rolloutd.rllib.recorder import Target

    target = Target.__new__(Target)
    state = {"stream": stream, "evaluation": None, "_infos": True, "_options": {}, "_address": daemon.address}
    vars(target).update(state)

    def rolloutd_output(context):
        return BatchOutput(target.open(context.config, context.worker_index), context.worker)

    restored = cloudpickle.loads(cloudpickle.dumps(rolloutd_output))
    runner_of(ppo("old", Earning).offline_data(output=restored, output_write_episodes=False)).sample()
    assert len(daemon.dataset(stream)) == 10


def taken(daemon, stream):
    """A stream whose rows a hook's do not fit."""
    with daemon.writer(stream) as writer:
        writer.append({"other": 1})
    return stream


@STACKS
def test_the_driver_gets_a_remote_runners_warning_and_error(stack, daemon, stream):
    config = ppo(stack, Earning, runners=1).environment(normalize_actions=False, clip_actions=True)
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    algorithm = record(config, taken(daemon, stream), address=daemon.address).build_algo()
    with told() as said, pytest.raises(rolloutd.ColumnError, match=r"env runner 1 has not recorded .*other"):
        algorithm.train()
    assert algorithm.env_runner_group.num_healthy_remote_workers() == 1
    algorithm.stop()
    assert ["clip_actions" in text for text in said] == [True]


def test_the_callback_alone_prints_a_remote_runners_error_in_the_driver(daemon, stream, capsys):
    config = ppo("new", Earning, runners=1).fault_tolerance(ignore_env_runner_failures=True)
    config.callbacks(on_sample_end=RecordingCallback(taken(daemon, stream), address=daemon.address))
    algorithm = config.build_algo()
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.sample(), local_env_runner=False)
    wait_for(lambda: "rolloutd: env runner 1 has not recorded" in capsys.readouterr().out, "the message")
    algorithm.stop()


@STACKS
@pytest.mark.no_cluster
def test_with_on_error_warn_refused_steps_are_counted_and_sampling_goes_on(stack, daemon, stream):
    runner = runner_of(record(ppo(stack, Earning), taken(daemon, stream), address=daemon.address, on_error="warn"))
    with told() as said:
        runner.sample(), runner.sample(), runner.stop()
    assert "20 samples were dropped in all" in said[-1]


@STACKS
@pytest.mark.no_cluster
def test_with_on_error_warn_steps_wait_for_a_daemon_that_is_away(stack, make_daemon):
    daemon = make_daemon()
    runner = runner_of(record(ppo(stack, Earning), "late", address=daemon.address, on_error="warn", timeout=0.5))
    with pytest.warns(rolloutd.RecordingWarning, match="no daemon"):
        runner.sample(), runner.sample()
    daemon.start()
    with told():
        runner.stop()
    assert len(wait_for(lambda: daemon.stream("late") and daemon.dataset("late"))) == 20


@pytest.mark.no_cluster
def test_with_evolve_a_stream_takes_a_policy_with_more_columns(daemon, stream):
    for model in ({}, {"use_lstm": True, "lstm_cell_size": 2}):
        runner_of(
            record(ppo("old", Earning).training(model=model), stream, address=daemon.address, evolve=True)
        ).sample()
    assert [state is None for state in daemon.dataset(stream).read()["state_out_0"]] == [True] * 10 + [False] * 10


@STACKS
def test_a_relative_output_is_published_when_the_algorithm_has_stopped(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = record(ppo(stack, Earning, runners=1), "private", output="rollouts")
    monkeypatch.chdir("/")
    algorithm = config.build_algo()
    steps = algorithm.train()["num_env_steps_sampled_lifetime"]
    algorithm.stop()
    assert len(rolloutd.Dataset(tmp_path / "rollouts/private")) == steps
    assert os.listdir(tmp_path / "rollouts") == ["private"]
