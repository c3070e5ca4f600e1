"""read_status on running, interrupted and finished runs."""

import socket

import pytest

import ops_committor_xai as ocx
from ops_committor_xai.sampling.collector.progress import ShotProgress
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from tests.cli.commands import run_command


def test_status_follows_collection_from_running_to_finished(toy, tmp_path, monkeypatch):
    file, statuses, update = tmp_path / "toy.shots", [], ShotProgress.update
    collector = ocx.CommittorCollector(toy.engine, toy.states, file, seed=0, progress=False)

    def read_and_interrupt(progress_bar, result):
        update(progress_bar, result)
        content = file.read_bytes()
        statuses.extend(ocx.read_status(file))
        assert file.read_bytes() == content
        if len(statuses) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ShotProgress, "update", read_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            collector.run([toy.snapshot], 100)
    running = statuses[-1]
    assert (running.state, running.target_count) == ("running", 100)
    assert running.count == len(ocx.read_shots(file).table)
    assert running.seconds_left == pytest.approx(
        3600 * (100 - running.count) / running.count_per_hour
    )
    assert "Time left" in str(running)

    (stopped,) = ocx.read_status(tmp_path)
    assert (stopped.state, stopped.seconds_left) == ("stopped", None)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "login-node")
        assert ocx.read_status(file)[0].state == "probably running"

    n_a, n_b = collector.run([toy.snapshot], 100).counts[0]
    output = run_command("status", file).output
    assert "collection, finished" in output
    assert "100 of 100 shots (100%)" in output
    assert f"±{(n_a * n_b / 100**2 / 99) ** 0.5:.3f}" in output


def test_status_of_extension_does_not_open_campaign(alanine_campaign, tmp_path):
    out = tmp_path / "more.nc"
    extension = ocx.extend_campaign(
        alanine_campaign, 4, out, platform="Reference", seed=0, progress=False
    )
    out.write_bytes(b"unreadable")
    (status,) = ocx.read_status(out)
    assert (status.kind, status.state) == ("extension", "finished")
    assert status.count == status.target_count == extension.last_step
    assert status.error == str(extension.summary)


@pytest.mark.filterwarnings("ignore::ops_committor_xai.utils.progress.CommittorWarning")
def test_status_of_rate_run_has_its_rates(tmp_path):
    toy = ocx.two_wells(barrier=4, n_spectators=0)
    sampler = ocx.RateSampler(
        toy.engine,
        toy.states,
        tmp_path / "run.rates",
        coordinate=toy.states[0].collectivevariable,
        seed=0,
        progress=False,
    )
    result = sampler.run(toy.initial_path(seed=0), n_shots=400)
    (status,) = ocx.read_status(tmp_path)
    assert (status.kind, status.state, status.target_count) == ("rate run", "finished", 400)
    assert str(result.get_rate("A", "B", force=True)) in status.error


def test_status_rejects_file_of_no_run(tmp_path):
    (file := tmp_path / "tps.nc").touch()
    with pytest.raises(UnsupportedSourceError, match="belongs to no collection"):
        ocx.read_status(file)
