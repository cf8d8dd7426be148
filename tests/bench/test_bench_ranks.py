"""`samefeed bench` under torchrun."""

import json
import os
import re
import shlex
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

import samefeed as sf
from samefeed._bench.figures import Timings, figures
from samefeed._bench.ranks import Job, Shard, joined_job
from samefeed._cli import bench, main
from samefeed._cli.report import show_report
from samefeed._device import Device
from samefeed._machine import usable_cores
from support.onnx_models import build, lookup, relu, save
from support.torchrun_jobs import finished, torchrun


@pytest.mark.filterwarnings("ignore:.*the model cannot take")
def test_bench_reports_each_rank_the_total_and_a_replay(tmp_path, capsys):
    """Log(0) is not finite. With this seed, only rank 1 meets a zero, at step 2."""
    model = build("float[batch, 1] x", "y = Log(x)", "float[batch, 1] y")
    path, source = save(model, tmp_path), sf.Random({"x": sf.Field((1,), values=sf.Integers(0, 9))})
    seed = next(
        seed
        for seed in range(10_000)
        if np.flatnonzero(sf.Feed(source, 24, seed=seed)[0]["x"] == 0).tolist() == [15]
    )
    flags = ["--batch-size=3", "--values=x=integers:0,9", f"--seed={seed}", "--warmup=1"]
    with torchrun(2, "-m", "samefeed", "--", "bench", path, *flags, "--steps=3", "--json") as job:
        status, out, err = finished(job)

    report = json.loads(out)
    ranks, found = report["ranks"], report["not_finite"]
    assert [(run["rank"], run["device"]) for run in ranks] == [(0, "cpu"), (1, "cpu")]
    slowest = min(run["samples_per_second"] for run in ranks)
    assert report["samples_per_second"] == pytest.approx(2 * slowest)
    assert report["latency_ms"]["max"] == max(run["latency_ms"]["max"] for run in ranks)
    assert [run["not_finite"] for run in ranks] == [None, found]
    assert (status, found["rank"], found["step"], found["count"]) == (1, 1, 2, 1)
    assert err.count("rank 1: output 'y' is not finite at step 2") == 1

    show_report(report)
    text = capsys.readouterr().out
    for run in ranks:
        rate = f"{run['samples_per_second']:,.1f} samples/s"
        assert re.search(rf"^{run['rank']} +{re.escape(run['machine'])} +cpu .*{rate}", text, re.M)
    assert re.search(rf"Total.*Throughput +{report['samples_per_second']:,.1f}", text, re.S)

    replay = shlex.split(found["replay"])[1:]
    assert main(replay) == 1
    assert "rank 1: output 'y' is not finite at step 2" in capsys.readouterr().err
    assert main([word.replace("1/2", "0/2") for word in replay]) == 0
    assert re.search("^Shard +0/2$", capsys.readouterr().out, re.M)


def test_bench_prints_one_report_and_succeeds(tmp_path):
    with torchrun(2, "-m", "samefeed", "bench", save(relu(), tmp_path), "--steps=2") as job:
        status, out, err = finished(job)
    assert status == 0, err
    assert re.findall(r"^(Model|Rank|\d|Total) ", out, re.M) == ["Model", "Rank", "0", "1", "Total"]


def test_a_point_that_fails_on_one_rank_loses_no_other(tmp_path):
    """Rows 3 and 5 are out of range. At step 1, rank 1 meets one, then rank 0, then neither."""
    path, data = save(lookup(5), tmp_path), tmp_path / "ids.npy"
    np.save(data, np.array([0, 0, 0, 5, 0, 5, *[0] * 6])[:, None])
    flags = [f"--data={data}", "--batch-size=1,2,3", "--start=1", "--warmup=0", "--steps=1"]
    with torchrun(2, "-m", "samefeed", "--", "bench", path, *flags, "--json") as job:
        status, out, _ = finished(job)
    first, second, last = json.loads(out)["points"]
    assert (status, first["error"][:7], second["error"][:7]) == (1, "rank 1:", "rank 0:")
    assert "--shard 1/2" in first["replay"]
    assert (last["error"], len(last["ranks"])) == (None, 2)
    assert last["threads"] == max(usable_cores() // 2, 1)


@pytest.mark.parametrize(
    ("ranks", "flags", "variable", "used"),
    [(1, [], "", 0), (3, [], "", 2), (16, [], "", 1), (3, ["--threads=5"], "", 5), (3, [], "1", 0)],
)
def test_local_ranks_share_the_cores(monkeypatch, threads, tmp_path, ranks, flags, variable, used):
    run, seen = onnxruntime.InferenceSession.run_with_iobinding, set()

    def recording(session, binding, options):
        seen.add(session.get_session_options().intra_op_num_threads)
        run(session, binding, options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", recording)
    monkeypatch.setattr(bench, "joined_job", lambda _: nullcontext(Job(Shard(), local_ranks=ranks)))
    monkeypatch.setattr("samefeed._bench.machine.usable_cores", lambda: 8)
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    assert main(["bench", save(relu(), tmp_path), "--steps=1", *flags]) == 0
    assert seen == {used}


def test_the_total_is_all_samples_over_the_slowest_ranks_time():
    total = figures([Timings([1, 1], [1, 1], samples=20), Timings([1, 1], [3, 5], samples=20)])
    assert (total["samples_per_second"], total["latency_ms"]["mean"]) == (4, 2500)
    assert total["feed_share"] == pytest.approx(4 / 14)


@pytest.mark.parametrize(("given", "used"), [("cuda", "cuda:3"), ("cuda:0", "cuda:0")])
def test_plain_cuda_is_the_local_ranks_device(monkeypatch, capsys, given, used):
    def refuse(device):
        raise RuntimeError(f"asked for {device}")

    monkeypatch.setattr(bench, "joined_job", lambda _: nullcontext(Job(Shard(7, 8), local_rank=3)))
    monkeypatch.setattr(Device, "check", refuse)
    assert main(["bench", "--device", given]) == 1
    assert f"asked for {used}" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*the model accepts")
def test_a_failed_step_names_its_rank_and_replays_its_shard(tmp_path, capsys):
    path = save(lookup(5), tmp_path)
    assert main(["bench", path, "--values=ids=constant:5", "--shard=2/4"]) == 1
    assert re.search(r"rank 2: step 0 failed.*\n.*--shard 2/4", capsys.readouterr().err)


def test_bench_waits_for_no_peer_outside_torchrun(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["bench", save(relu(), tmp_path), "--steps=1", "--json"]) == 0
    assert "ranks" not in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0", "a/b"])
def test_a_bad_shard_is_a_usage_error(shard, capsys):
    assert main(["bench", f"--shard={shard}"]) == 2
    assert "expected RANK/WORLD" in capsys.readouterr().err


def test_torchrun_and_a_shard_contradict(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert main(["bench", "--shard=0/2"]) == 1
    assert "leave out --shard" in capsys.readouterr().err


def test_what_gloo_prints_as_it_connects_stays_out_of_the_report(monkeypatch, capfd):
    distributed = Mock(init_process_group=lambda _: os.write(1, b"[Gloo] Rank 0 is connected"))
    monkeypatch.setattr("samefeed._bench.ranks.under_torchrun", lambda: True)
    monkeypatch.setattr("samefeed._bench.ranks.require", lambda _: distributed)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with joined_job(None):
        os.write(1, b"{}")
    assert tuple(capfd.readouterr()) == ("{}", "[Gloo] Rank 0 is connected")
